"""A job's folder of handmade traces."""

from tests import trace_text


def record(job, name, idle_us=0, ranks=(0, 1)):
    """Three steps of 1000 µs plus `idle_us`, each with 600 µs of compute and 150 µs of exposed communication."""
    events = []
    for number in range(3):
        marker, *work = trace_text.step(number + 1, 5_000_000 + (1000 + idle_us) * number)
        events += [marker | {"dur": 1000 + idle_us}, *work]
    for rank in ranks:
        trace_text.save(job / name / f"rank{rank}.json", trace_text.text(events, rank=rank))
    return job / name


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-900])
