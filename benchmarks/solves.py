"""A bare closure's solve to 1e-5 in every sample, beside the best solver of either peer.

python -m benchmarks.solves [WORD ...]    # such as: conv 16x8x8x8 0.98 trained; or: all
"""

from .contest import Closure, print_contest
from .prepare import prepared
from .workloads import COLUMNS, chosen_cases


def main() -> None:
    cases = ((case, (Closure(prepared(case)[0]),)) for case in chosen_cases())
    print_contest("Solves of a bare closure", COLUMNS, "fastest_solve", cases)


if __name__ == "__main__":
    main()
