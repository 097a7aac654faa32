import csv
import io

from markdown_it import MarkdownIt
from support.runs import named_run, row, run_of, small_run

from jaxprof.results.timing import Timing

CONTRACT = (
    "case,device,runtime,batch,size,dtype,threads,quantize,direction,calls,layer,kind,params,"
    "flops,bytes,alone_ms,in_model_ms,fused_into,model_ms"
)


def records(run, **view):
    return list(csv.DictReader(io.StringIO(run.render("csv", **view))))


def test_csv_has_the_contracts_columns_and_no_totals():
    lines = small_run().render("csv").splitlines()
    assert lines[0].startswith(CONTRACT)
    assert lines[1].startswith("0,cpu,xla,2,,float32,,,forward,1,stem,conv,100,2000,300,1,,,8,")
    assert len(lines) == 5


def test_unknown_is_empty_and_zero_is_zero():
    (record,) = records(run_of([row(0, "a", Timing(), flops=None, params=0)]))
    assert [record[name] for name in ("flops", "alone_ms", "share", "params")] == ["", "", "", "0"]


def test_csv_follows_the_view():
    assert [(r["layer"], r["alone_ms"]) for r in records(small_run(), depth=1, top=1)] == [
        ("fire2", "6")
    ]


def test_names_are_not_formulas():
    names = [record["layer"] for record in records(named_run("=1+1", "@x", "a,b"))]
    assert names == ["'=1+1", "'@x", "a,b"]


def test_names_stay_text_in_markdown_and_html():
    run = named_run("<script>", "a|b", "*x*", "_y_", "[z](u)", "relu_conv1")
    from_markdown = MarkdownIt().enable("table").render(run.render("md"))
    for page in (from_markdown, run._repr_html_()):
        for name in ("&lt;script&gt;", "a|b", "*x*", "_y_", "[z](u)", "relu_conv1"):
            assert f">{name}</td>" in page
        assert "<script>" not in page
