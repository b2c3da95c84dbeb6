"""A job of two ranks that times `import torch`, and all from there to an all_reduce's result."""

import sys
import time

LIMIT_S = 3


def main() -> None:
    start = time.perf_counter()
    import torch
    import torch.distributed as dist

    imported = time.perf_counter()
    dist.init_process_group("plait")
    x = torch.ones(4)
    dist.all_reduce(x)
    assert x.tolist() == [2] * 4
    extra = time.perf_counter() - imported
    print(f"import torch: {imported - start:.2f} s; first all_reduce: {extra:.2f} s more")
    if extra > LIMIT_S:
        sys.exit(f"that is over the limit of {LIMIT_S} s")


if __name__ == "__main__":
    main()
