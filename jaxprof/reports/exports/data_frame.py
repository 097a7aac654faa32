"""A run as a pandas DataFrame."""

from typing import Any

from jaxprof.analysis.views import View
from jaxprof.errors import RequestError
from jaxprof.reports.exports.csv_format import COLUMNS, profile_records
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Profile


def data_frame(profile: Profile, view: View) -> Any:
    """Whole numbers and flags get pandas's nullable types, so that they can be unknown."""
    try:
        import pandas
    except ImportError:
        raise RequestError("to_pandas() needs pandas.", "Run: pip install pandas") from None
    records = profile_records(mask_profile(profile), view)
    return pandas.DataFrame(
        {name: pandas.array([record.get(name) for record in records]) for name in COLUMNS}
    )
