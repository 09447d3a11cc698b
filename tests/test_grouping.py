"""--by: groups, and dates as exports and spreadsheets write them."""

import numpy as np
import pandas as pd
import pytest

from polarkit.data.frames import as_table
from polarkit.data.grouping import Grouping
from polarkit.data.sources import read_tables
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions


def grouped(tables, *by):
    grouping = Grouping.parse(by)
    for table in tables:
        grouping.add(table)
    groups = grouping.finish()
    return ["|".join(groups.keys[code]) for code in groups.codes]


def of(values, spec):
    return grouped([as_table(pd.DataFrame({"date": values}))], spec)


TIMES = pd.Series(pd.to_datetime(np.random.default_rng(0).integers(9 * 10**8, 18 * 10**8, 150), unit="s"))
SECONDS = (TIMES - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
STYLES = (
    *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%d %H:%M:%S-05:00", "%Y/%m/%d", "%Y%m%d", "%Y%m%dT%H%M%SZ"),
    *("%a %b %d %H:%M:%S +0000 %Y", "%a, %d %b %Y %H:%M:%S GMT", "%B %d, %Y at %I:%M %p", "%Y-%m-%d %H:%M:%S EST"),
    *("%d/%m/%Y %H:%M", "%-m/%-d/%y %-I:%M %p", "%d.%m.%Y", "%d-%b-%y"),
    *("%a %d/%m/%Y", "%d/%m/%Y - %H:%M", "%A, %d.%m.%Y %H:%M Uhr", "%d/%m/%Y %Hh%M", "%d %m %Y", "%d/%m/%Y %-I %p"),
    *("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%-I:%M %p · %b %d, %Y", "%Y年%-m月%-d日", "%d/%b/%Y:%H:%M:%S +0000"),
    "%a %b %d %Y %H:%M:%S GMT+0200 (CEST)",
)
COLUMNS = {
    **{style: TIMES.dt.strftime(style) for style in STYLES},
    **{"times": TIMES, "zoned": TIMES.dt.tz_localize("Asia/Tokyo"), "dates": TIMES.dt.date},
    **{"seconds": SECONDS, "fractions": SECONDS + 0.5, "milliseconds": SECONDS * 1000, "nanoseconds": SECONDS * 10**9},
}


@pytest.mark.parametrize("style", COLUMNS)
def test_dates_in_any_style_and_format_fall_into_the_periods_that_pandas_finds(style, tmp_path):
    frame = pd.DataFrame({"id": range(len(TIMES)), "date": COLUMNS[style]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        assert grouped(read_tables(str(file), ReadOptions()), "date:day") == list(TIMES.dt.date.astype(str))
    weeks = [f"{year}-W{week:02}" for year, week, _ in TIMES.dt.isocalendar().to_numpy()]
    assert of(COLUMNS[style], "date:week") == weeks


def test_months_years_and_blanks():
    assert of(["202403", "2024-03-31", None, "(blank)", "NaT"], "date:month") == ["2024-03"] * 2 + ["(blank)"] * 3
    assert of([2024.0, None], "Date:Year") == ["2024", "(blank)"]
    assert of(["03/04/2024"], "date:year") == ["2024"]
    assert of(["03.04.2024"], "date:month") == ["2024-04"]


@pytest.mark.parametrize(
    ("values", "spec", "message"),
    [
        (["2024-03-01", "03/04/2024"], "date:month", "row 2.*day or the month first"),
        (["13/04/2024", "04/13/2024"], "date:month", "row 1.*has 13/04/2024, but.*row 2"),
        (["2024-03"], "date:week", "not a date that tells the week"),
        (["March 3"], "date:month", "not a date"),
        (["24-03-31"], "date:month", "not a date"),
        (["45321"], "date:month", "not a date"),
        (["yesterday"], "date:day", "not a date"),
        (["2024-03-01"], "date:fortnight", "day, week, month, year"),
        (["2024-03-01"], "source", "no column 'source'.*--keep_columns"),
        (list(range(20_001)), "date", "over 20,000 different values"),
    ],
)
def test_what_is_no_date_or_could_be_two_is_refused(values, spec, message):
    with pytest.raises(UserError, match=message):
        of(values, spec)


def test_groups_are_crossed_and_ordered_across_the_pieces_of_a_file():
    pieces = [{"a": ["x ", "'@b", None], "n": [10, 9, 9]}, {"a": ["@b", "x"], "n": [10.0, 10.0]}]
    grouping = Grouping.parse(["a", "n"])
    for piece in pieces:
        grouping.add(as_table(pd.DataFrame(piece)))
    groups = grouping.finish()
    assert groups.keys == [("@b", "9"), ("@b", "10"), ("x", "10"), ("(blank)", "9")]
    assert groups.codes.tolist() == [2, 0, 3, 1, 2]
