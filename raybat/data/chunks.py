"""Divide work into runs of about equal cost."""

from collections.abc import Callable, Iterable, Iterator


def chunks[Item](items: Iterable[Item], cost_of: Callable[[Item], int], least: int) -> Iterator[list[Item]]:
    """The items in their order. Each run but the last costs at least `least`."""
    run: list[Item] = []
    cost = 0
    for item in items:
        run.append(item)
        cost += cost_of(item)
        if cost >= least:
            yield run
            run, cost = [], 0
    if run:
        yield run
