import re
from dataclasses import replace

import pytest
from rich.console import Console

from tracelens.report import blocks, palette
from tracelens.report.html import as_html_fragment
from tracelens.report.markdown import as_markdown
from tracelens.report.text import as_text

RISING = blocks.Series("rising", palette.COMPUTE, [2, 8, 32], [0, 50, 100])
CHART = blocks.Chart("Title", "GPUs", "seconds", [RISING], "{:.0f}".format, log_x=True)


def printed(chart):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(as_text([chart]))
    return captured.get()


@pytest.mark.parametrize(("log_x", "share"), [(True, 0.5), (False, 0.2)])
def test_a_point_lies_where_its_axis_puts_it(log_x, share):
    chart = replace(CHART, log_x=log_x)
    last, middle, first = (row.index("●") for row in printed(chart).splitlines()[:-1] if "●" in row)
    assert (middle - first) / (last - first) == pytest.approx(share, abs=0.02)
    assert re.findall(r'class="dot compute" style="left:([\d.]+)%', as_html_fragment([chart])) == [
        "0.0",
        str(100 * share),
        "100.0",
    ]


def test_every_output_names_the_axes_the_series_and_the_marked_points():
    banded = RISING._replace(band=[(0, 0), (30, 70), (60, 140)])
    chart = replace(CHART, series=[banded], marked=[blocks.Marked("<b>turn[/]", 8, 50)], note="A note.")
    for output in (printed(chart), as_markdown([chart])):
        assert all(word in output for word in ("Title", "GPUs", "seconds", "● rising", "◎ <b>turn[/]", "░", "A note."))
    html = as_html_fragment([chart])
    assert all(word in html for word in ("GPUs", "seconds", "<polygon", "&lt;b&gt;turn", "A note."))


def test_one_value_is_drawn_and_none_is_left_out():
    single = replace(CHART, series=[RISING._replace(ys=[None, 5, None]), RISING._replace(ys=[None] * 3)])
    assert printed(single).count("●") == 2  # the point, and the legend
    assert as_html_fragment([single]).count('class="dot') == 1
    assert blocks.page(replace(CHART, series=[RISING._replace(ys=[None] * 3)])) == []
