import benchmarks.pairs  # isort: skip
import torch

import benchmarks.soak
from benchmarks.harness import argument_parser
from benchmarks.soak.traffic import soak


def main() -> None:
    parser = argument_parser(benchmarks.soak.__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the server needs the cores more than the checks do
    result = soak(args.requests)
    lines = [
        f"{result.answered} requests answered rightly and {result.abandoned} abandoned "
        f"by their callers, in {result.seconds:.0f} s",
        f"{result.stalled} stalled readers, {result.weight_updates} weight updates, "
        f"{result.forced_failures} allocations made to fail",
        "Resident MiB of the API server, the engine core and the worker: "
        "{} halfway, {} at the end".format(*result.resident_mib),
        *(f"  {name} {value:g}" for name, value in result.metrics.items() if value),
    ]
    print(text := "\n".join(lines))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "soak.txt").write_text(text + "\n")


if __name__ == "__main__":
    main()
