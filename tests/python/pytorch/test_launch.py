"""Whole programs, from `import torch` to the interpreter's exit."""

import re
import sys
import textwrap

from example_jobs import EXAMPLES
from ranks import run_command


def python(*arguments):
    return run_command(sys.executable, *arguments, check=False)


def script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


def test_the_entry_points_load_nothing_and_never_raise():
    code = """if True:
        import sys
        import plait.torch._register as entry
        assert not {"torch", "numpy", "plait._core"} & set(sys.modules)
        sys.modules["torch"] = None
        entry.autoload()
    """
    assert python("-c", code) == (0, "")


def test_torchrun_restarts_a_failed_job(tmp_path):
    path = script(
        tmp_path,
        """
        import os, sys, torch, torch.distributed as dist
        assert "plait._core" not in sys.modules
        dist.init_process_group("plait")
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0 and dist.get_rank() == 0:
            os._exit(1)
        x = torch.ones(1)
        dist.all_reduce(x)
        os.write(1, f"attempt {attempt} sum {x.item()}\\n".encode())
        dist.destroy_process_group()
        """,
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    status, output = python(*launcher, *address, path)
    assert status == 0, output
    assert output.count("attempt 1 sum 2.0") == 2


def test_plait_run_replaces_gloo_in_an_unedited_script(tmp_path):
    path = script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.ones(1, dtype=torch.uint16)  # Gloo refuses this type.
        dist.all_reduce(x)
        print(dist.get_backend(), x.item())
        """,
    )
    status, output = python("-m", "plait", "run", "--replace-gloo", "-n", 2, path)
    assert status == 0, output
    assert output.count("gloo 2") == 2
    assert output.count("in place of Gloo") == 1


def test_exit_is_clean_with_work_in_flight_and_in_forked_children(tmp_path):
    path = script(
        tmp_path,
        """
        import atexit, os, sys, torch, torch.distributed as dist
        peer = os.fork()
        rank = int(peer == 0)
        dist.init_process_group("plait", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        group = dist.new_group()
        kept = dist.irecv(torch.ones(1), 1 - rank, tag=1)
        kept.get_future().then(lambda future: None)
        dist.irecv(torch.ones(1), 1 - rank, group, tag=2)

        child = os.fork()
        if child == 0:
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0

        x = torch.ones(1 << 22)
        dist.barrier()  # An exit waits only two seconds for its work, and a child may take longer.
        last = dist.all_reduce(x, async_op=True)
        if rank == 0:
            last.wait()
            assert x.eq(2).all()
            assert os.waitpid(peer, 0)[1] == 0
        """,
    )
    assert python("-W", "ignore", path, tmp_path / "store") == (0, "")


def test_the_recovery_example_loses_rank_0_and_finishes():
    launcher = ["-m", "plait", "run", "--keep-going", "-n", 3]
    _, output = python(
        *launcher, sys.executable, EXAMPLES / "survive_a_lost_rank.py", "--victim", 0
    )
    losses = re.findall(r"finished on 2 ranks with loss (\S+)", output)
    assert len(losses) == 2, output
    assert losses[0] == losses[1]
    assert float(losses[0]) < 0.01
