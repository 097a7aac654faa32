"""Makes the published runs from the samples: `python -m support.published`, from `tests`."""

import json
from dataclasses import MISSING, fields, replace

from jaxprof.importers.formats import import_run
from jaxprof.results import published
from jaxprof.results.file_format.json_file import FORMAT_VERSION
from support.samples import sample

# Each one's sample, model, credit, and what the page around its table says of the device.
SOURCES = {
    "vgg16-a100": (
        "deeppool_vgg16_a100.txt",
        "vgg16",
        "Figures from the DeepPool project's VGG16 profile (DeepPoolML/DeepPool on GitHub).",
        {"device": "gpu", "device_name": "NVIDIA A100"},
    ),
    "googlenet-boda": (
        "boda_googlenet.txt",
        "googlenet",
        "Figures from moskewcz's profile of GoogLeNet with Boda and with cuDNN 5 "
        "(GitHub gist bc3be55afd2d15e90100a1957ca805be, 2016).",
        {"device": "gpu"},
    ),
    "tinyyolo-onnx": (
        "onnx_nodes_tinyyolo.txt",
        "tinyyolo",
        "Figures from a published listing of Tiny YOLOv2's ONNX nodes, titled "
        "cutlass_warmup_separete_profiling_results. It names no author and no device.",
        {},
    ),
    "vgg16-mlmodelscope": (
        "mlmodelscope_vgg16.txt",
        "vgg16",
        "Figures from the MLModelScope project's layer information for VGG16.",
        {},
    ),
    "squeezenet-jetson-tx1": (
        "ck_squeezenet_jetson_tx1.txt",
        "squeezenet",
        "Figures from Collective Knowledge, by Grigori Fursin and its contributors "
        "(entry 1eb2f50d4620903e:148f898e4808b2db, 2017).",
        {},
    ),
}


def made(name):
    file, model, credit, device = SOURCES[name]
    run = import_run(str(sample(f"published/{file}")))
    return replace(
        run,
        model=model,
        id=published.PREFIX + name,
        cases=[replace(case, **device) for case in run.cases],
        created=None,
        settings={key: text for key, text in run.settings.items() if key != "imported_from"},
        versions={key: text for key, text in run.versions.items() if key != "jaxprof"},
        credit=credit,
    )


def without_defaults(record):
    def default(field):
        return field.default if field.default_factory is MISSING else field.default_factory()

    return {f.name: x for f in fields(record) if (x := getattr(record, f.name)) != default(f)}


if __name__ == "__main__":
    for each in SOURCES:
        document = {"format_version": FORMAT_VERSION, **without_defaults(made(each))}
        text = json.dumps(document, default=without_defaults).replace('{"index"', '\n{"index"')
        (published.FOLDER / f"{each}.json").write_text(text.replace(" \n", "\n") + "\n")
