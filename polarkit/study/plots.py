"""The geometry of shares.html's plots. Positions run from 0 to 1, and the template draws them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polarkit.data.dates import first_day
from polarkit.data.grouping import BLANK, Groups
from polarkit.study.estimator import Estimate

# Past these, only the largest are plotted. The table has them all.
MOST_PANELS, MOST_ROWS = 12, 40
AXIS_ENDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class Mark:
    """One group's share."""

    name: str
    posts: int
    labelled: int
    share: float
    low: float
    high: float
    # Its place in time.
    x: float = 0.0


@dataclass(frozen=True)
class Panel:
    """One series over time."""

    name: str
    marks: list[Mark]
    # The width of one period.
    step: float

    @property
    def stretches(self) -> list[list[Mark]]:
        """The checked marks in runs. No line or band may bridge a period that is unchecked or has no posts."""
        runs: list[list[Mark]] = []
        for mark in (mark for mark in self.marks if mark.labelled):
            if not runs or mark.x - runs[-1][-1].x > 1.5 * self.step:
                runs.append([])
            runs[-1].append(mark)
        return runs


@dataclass(frozen=True)
class Plot:
    """A label's shares by some columns: in panels if one is a period, and else in rows."""

    title: str
    # The share at the end of the axis.
    end: float
    panels: list[Panel]
    rows: list[Mark]
    # The periods that are named under the axis, with their places.
    ticks: dict[str, float]
    left_out: int
    # Posts that have no place in time.
    undated: int = 0

    @property
    def has_unchecked(self) -> bool:
        return any(not mark.labelled for panel in self.panels for mark in panel.marks)


def plot(names: Sequence[str], periods: Sequence[str | None], groups: Groups, found: Estimate) -> Plot:
    """`names` and `periods` describe the columns of the groups' keys."""
    posts = np.bincount(groups.codes).tolist()
    figures = list(zip(posts, found.labelled, found.share, found.low, found.high, strict=True))
    title = " and ".join(period or name for name, period in zip(names, periods, strict=True))
    time = next((place for place, period in enumerate(periods) if period), None)
    dated = [] if time is None else sorted({key[time] for key in groups.keys} - {BLANK})
    if time is None or len(dated) < 2:
        marks = [Mark(", ".join(key), *own) for key, own in zip(groups.keys, figures, strict=True)]
        rows = _largest(marks, [mark.posts for mark in marks], MOST_ROWS)
        return Plot(title, _axis_end(rows), [], rows, {}, len(marks) - len(rows))

    period = str(periods[time])
    days = {name: first_day(name, period).toordinal() for name in dated}
    length = {"day": 1, "week": 7, "month": 30.4, "year": 365.2}[period]
    start, reach = days[dated[0]] - length / 2, days[dated[-1]] - days[dated[0]] + length
    places = {name: (day - start) / reach for name, day in days.items()}
    middle = min(dated, key=lambda name: abs(places[name] - 0.5))
    ticks = {name: places[name] for name in (dated[0], *([middle] if 0.4 < places[middle] < 0.6 else []), dated[-1])}
    series = defaultdict(list)
    for key, own in zip(groups.keys, figures, strict=True):
        if key[time] != BLANK:
            name = ", ".join(key[:time] + key[time + 1 :])
            series[name].append(Mark(key[time], *own, places[key[time]]))
    every = [Panel(name, marks, length / reach) for name, marks in series.items()]
    panels = _largest(every, [sum(mark.posts for mark in panel.marks) for panel in every], MOST_PANELS)
    undated = len(groups.codes) - sum(mark.posts for panel in every for mark in panel.marks)
    end = _axis_end([mark for panel in panels for mark in panel.marks])
    return Plot(title, end, panels, [], ticks, len(every) - len(panels), undated)


def _largest(items: list, sizes: list[int], most: int) -> list:
    return [items[place] for place in np.sort(np.argsort(np.negative(sizes), kind="stable")[:most])]


def _axis_end(marks: Sequence[Mark]) -> float:
    highest = max(mark.high if mark.labelled else mark.share for mark in marks)
    return next((end for end in AXIS_ENDS if end >= highest), 1.0)
