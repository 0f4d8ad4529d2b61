import benchmarks.pairs  # isort: skip
import torch

import benchmarks.soak
from benchmarks.harness import argument_parser
from benchmarks.soak.traffic import ENGINES, soak


def main() -> None:
    parser = argument_parser(benchmarks.soak.__doc__, parts=list(ENGINES))
    parser.add_argument("--requests", type=int, default=20_000, help="over all parts")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the server needs the cores more than the checks do
    args.out.mkdir(parents=True, exist_ok=True)
    shares = {engine: ENGINES[engine].share for engine in args.parts}
    for engine, share in shares.items():
        result = soak(engine, -(-args.requests * share // sum(shares.values())))
        lines = [
            f"{engine}: {result.answered} requests answered rightly and "
            f"{result.abandoned} abandoned by their callers, in {result.seconds:.0f} s",
            f"{result.stalled} stalled readers, {result.weight_updates} weight "
            f"updates, {result.forced_failures} allocations made to fail",
            "Resident MiB of the API server, the engine core and the worker: "
            "{} halfway, {} at the end".format(*result.resident_mib),
            *(f"  {name} {value:g}" for name, value in result.metrics.items() if value),
        ]
        print(text := "\n".join(lines), flush=True)
        (args.out / f"soak-{engine}.txt").write_text(text + "\n")


if __name__ == "__main__":
    main()
