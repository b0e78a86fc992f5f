"""Does the error bar cover the true radius, and does any unstable map pass?

python -m benchmarks.coverage [small] [large] [travelling]
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tests.zoo.coverage import FAMILIES, Tally, maps, measure
from tests.zoo.large_maps import large_maps, measure_coarsely
from tests.zoo.travelling import TRAVELLING, measure_travelling

from .timing import heading, row
from .words import picked

COUNTS = {8: 200, 32: 200, 100: 120, 200: 100, 512: 16, 1100: 2}
"""Maps of each family, by width."""
LARGE_RADII: dict[str, Callable[[], Tensor]] = {
    "from 0.1 to 1.5": lambda: 0.1 + 1.4 * torch.rand(12),
    "within 1e-2 of the limit": lambda: 0.99 + 0.02 * torch.rand(4),
}
"""The radii of each family's large maps."""
TRAVELLING_COUNT = 16
"""Maps of each family that carries disturbances one way."""


def table(
    title: str,
    precision: str,
    measure_family: Callable[[str, list[Tally]], None],
    families: Iterable[str] = FAMILIES,
) -> None:
    columns = ("Covered", precision, "Worst error of those", "Unstable passed", "Stable failed")
    heading(f"{title}, three estimates a map", "Family", "Maps", *columns)
    total = Tally()
    for family in (*families, None):
        tally = Tally() if family else total
        if family:
            measure_family(family, [tally, total])
        shares = (f"{n / tally.maps:.2%}" for n in (tally.covered, tally.converged))
        row(
            family or "All",
            tally.maps // 3,
            *shares,
            f"{tally.worst_error:.0e}",
            tally.unstable_passed,
            tally.stable_failed,
        )


def small() -> None:
    def measure_family(family: str, tallies: list[Tally]) -> None:
        for width, count in COUNTS.items():
            measure(*maps(family, width, count), tallies)

    table("Error bars", "Within 1e-3 by its bar", measure_family)


def large() -> None:
    for name, radii in LARGE_RADII.items():

        def measure_family(
            family: str, tallies: list[Tally], radii: Callable[[], Tensor] = radii
        ) -> None:
            seed = int(torch.randint(2**31, ()))
            measure_coarsely(*large_maps(family, radii()), tallies, seed)

        title = f"Coarse bars for 10,240 elements and radii {name}"
        table(title, "Within a tenth of the margin, or 1e-3", measure_family)


def travelling() -> None:
    def measure_family(family: str, tallies: list[Tally]) -> None:
        for _ in range(TRAVELLING_COUNT):
            measure_travelling(family, 0.2 + 1.1 * torch.rand(()).item(), tallies)

    title = "Coarse bars where disturbances travel, for radii from 0.2 to 1.3"
    table(title, "Within a tenth of the margin, or 1e-3", measure_family, TRAVELLING)


def main() -> None:
    tables = {"small": small, "large": large, "travelling": travelling}
    for name in picked(list(tables)):
        torch.manual_seed(0)
        tables[name]()


if __name__ == "__main__":
    main()
