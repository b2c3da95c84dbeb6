"""The code around the manual's snippets: the set-up that they leave out, and checks to run after.

test_docs.py looks a snippet's template up in TEMPLATES by its page, its language and a phrase that
it contains. A snippet without a template runs unchanged.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    program: str = "SNIPPET"  # The snippet replaces the line that says SNIPPET.
    ranks: int = 2  # Unless the snippet says `plait run -n N`. With 0, C++ is only compiled.
    killed: tuple[int, ...] = ()
    needs: tuple[str, ...] = ()  # Packages of the dependency group "examples".


CPP_PRELUDE = r"""
#include <plait/plait.h>

#include <filesystem>
#include <fstream>
#include <thread>

#define ASSERT_TRUE(condition) \
  if (!(condition)) throw std::runtime_error(#condition)

// Stands in for MPI: the root's bytes go through a file.
constexpr int MPI_CHAR = 0;
void MPI_Bcast(char* data, int count, int, int root, int own_rank) {
  if (own_rank == root) {
    std::ofstream("draft").write(data, count);
    std::filesystem::rename("draft", "sent");
  }
  while (!std::ifstream("sent").read(data, count)) std::this_thread::yield();
}
"""

TEMPLATES = {}

TEMPLATES["clusters.md", "python"] = {
    "comm.bcast": Template("""
        import os, pathlib, plait, ranks

        class comm:  # Stands in for mpi4py's: rank 0's text goes through a symlink.
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

            def bcast(text):
                if comm.rank == 0:
                    os.symlink(text, "sent")
                ranks.eventually(pathlib.Path("sent").is_symlink, "rank 0's text")
                return os.readlink("sent")

        os.environ.clear()
        SNIPPET
        assert ctx.world.size == 2
        ranks.assert_usable(ctx.world)
    """),
}

TEMPLATES["clusters.md", "cpp"] = {
    "MPI_Bcast": Template("""
        const int rank = std::stoi(std::getenv("RANK")), size = 2, communicator = rank;
        clearenv();
        SNIPPET
        ASSERT_TRUE(context.world().size() == 2);
        context.world().barrier();
    """),
}

TEMPLATES["collectives.md", "python"] = {
    "np.full(1024": Template("""
        SNIPPET
        assert (x == 6).all()
    """),
    "counts=counts": Template(
        """
        import numpy as np, plait
        group = plait.init().world
        mine = np.full([3, 0, 5][group.rank], group.rank, np.float32)
        SNIPPET
        assert everything.tolist() == [0] * 3 + [2] * 5
        """,
        ranks=3,
    ),
    "compress=": Template("""
        import numpy as np, plait
        group = plait.init().world
        x = np.ones(100, np.float32)
        SNIPPET
        assert (x == 2).all()
    """),
    "ready_gradients()": Template("""
        import numpy as np, plait
        group = plait.init().world
        gradients = {"weight": np.full(6, 1.0), "bias": np.full(2, 5.0)}
        ready_gradients = lambda: sorted(gradients.items(), reverse=group.rank == 1)
        SNIPPET
        for work in works:
            work.wait()
        assert (gradients["weight"] == 2).all() and (gradients["bias"] == 10).all()
    """),
    "is_source=have_it": Template("""
        import numpy as np, plait
        group = plait.init().world
        if have_it := group.rank == 1:
            table = np.eye(2)
        SNIPPET
        assert table.tolist() == [[1, 0], [0, 1]]
    """),
    "group.shrink()": Template(
        """
        import numpy as np, plait, ranks
        group, x = plait.init().world, np.ones(4)
        if group.rank == 0:
            ranks.die()
        SNIPPET
        assert list(group.members) == [1, 2]
        ranks.assert_usable(group)
        """,
        ranks=3,
        killed=(0,),
    ),
}

TEMPLATES["collectives.md", "cpp"] = {
    "ReduceOp::sum": Template("""
        SNIPPET
        ASSERT_TRUE(x == std::vector<float>(1024, 1));
    """),
}

TEMPLATES["commands.md", "python"] = {
    "run_ranks(": Template(
        """
        import pathlib
        pathlib.Path("train.py").write_text("import os; os.mkdir(os.environ['RANK'])")
        SNIPPET
        assert status == 0
        assert len(list(pathlib.Path().glob("[0-3]"))) == 4
        """,
        ranks=1,
    ),
}

ELASTIC_PRELUDE = """
        import plait.torch, ranks, torch
        from torch.nn.functional import cross_entropy
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
"""

TEMPLATES["README.md", "python"] = {
    "Elastic(": Template(f"""{ELASTIC_PRELUDE}
        batch = lambda *_: torch.randn(8, 4)
        SNIPPET
        assert model.weight.abs().max() < 1e-3
    """),
    "from_pretrained": Template(
        """
        from pretrained import models
        name, batches = models.save_tiny("tiny"), [models.make_batch()] * 2
        SNIPPET
        assert pipe.step(batch, labels) < loss
        """,
        ranks=1,
        needs=("transformers",),
    ),
    "replicas=2": Template(
        """
        import torch
        features = {"clicked": torch.tensor([7, 9]), "seen": torch.tensor([[1, 2], [3, 1 << 40]])}
        loss_fn = torch.sum
        SNIPPET
        assert job.is_server or job.steps == 1
        """,
        ranks=3,
    ),
}

TEMPLATES["elastic.md", "python"] = {
    "steps(100)": Template(f"""{ELASTIC_PRELUDE}
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 80)
        batch, loss_fn = lambda *_: [torch.randn(8, 4)] * 2, torch.nn.functional.mse_loss
        SNIPPET
        assert mean_loss < 1e-6
    """),
    "ignore_index": Template(f"""{ELASTIC_PRELUDE}
        inputs, labels = torch.eye(4), torch.tensor([0, 1, -100, 3])
        batch = lambda _, shard: (inputs.chunk(2)[shard], labels.chunk(2)[shard])
        SNIPPET
        trainer = plait.torch.Elastic(model, optimizer, shards=2)
        for _ in trainer.steps(1):
            torch.testing.assert_close(trainer.backward(loss), cross_entropy(model(inputs), labels))
    """),
    "default_collate": Template(f"""{ELASTIC_PRELUDE}
        import functools
        dataset = torch.utils.data.TensorDataset(*[torch.ones(256, 4)] * 2)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        loss_fn = torch.nn.functional.mse_loss
        trainer = plait.torch.Elastic(model, optimizer, state=dict(schedule=schedule))
        SNIPPET
        assert (trainer.step, schedule.last_epoch) == (6, 3)
    """),
    "on_change=": Template(
        f"""{ELASTIC_PRELUDE}
        SNIPPET
        for step in trainer.steps(2):
            if (step, trainer.rank) == (1, 1):
                ranks.die()
        assert [(event.kind, event.ranks) for event in events] == [("lost", (1,))]
        """,
        killed=(1,),
    ),
    "checkpoint_every=": Template(f"""{ELASTIC_PRELUDE}
        SNIPPET
        list(trainer.steps(3))
        open("run-1/elastic-000000003.safetensors").close()
    """),
    "load_file": Template(
        f"""{ELASTIC_PRELUDE}
        list(plait.torch.Elastic(model, optimizer, checkpoint="run-1").steps(1000))
        saved, model = model, torch.nn.Linear(4, 4)
        SNIPPET
        assert model.weight.equal(saved.weight)
        """,
        ranks=1,
    ),
}

TEMPLATES["engine.md", "python"] = {
    "layer.backward": Template("""
        import numpy as np, plait

        class Layer:
            def __init__(self, dy):
                self.dy, self.dx, self.grad, self.weight = dy, *np.zeros((3, 4))

            def backward(self):
                self.grad[:] = self.dy * (ctx.world.rank + 1)
                self.dx[:] = 2 * self.dy

            def step(self):
                self.weight -= self.grad

        last = Layer(np.ones(4))
        layers = [Layer(last.dx), last]
        SNIPPET
        assert [layer.weight.tolist() for layer in layers] == [[-3] * 4, [-1.5] * 4]
    """),
}

TEMPLATES["controller.md", "python"] = {
    "controller.replace": Template(
        """
        import os, signal, numpy, plait

        def with_a_kill():
            yield numpy.ones(3)
            from plait.status._query import query_jobs
            os.kill(query_jobs(os.getpid())[0].ranks[2].pid, signal.SIGKILL)
            yield numpy.full(3, 2.0)

        batches = with_a_kill()
        SNIPPET
        assert [total.tolist() for total in totals] == [[8] * 3] * 4
        """,
        ranks=1,
    ),
    "print(future.result())": Template(
        """
        import numpy, plait
        SNIPPET
        assert [result.tolist() for result in future.result()] == [[8] * 3] * 4
        """,
        ranks=1,
    ),
}

TEMPLATES["joining.md", "python"] = {
    "group.rejoin()": Template("""
        SNIPPET
        assert (step, group.size, ctx.joined) == (100, 2, False)
    """),
}

TEMPLATES["language-models.md", "python"] = {
    "from_pretrained": Template(
        """
        from pretrained import models
        name, prompts = models.save_tiny("tiny"), models.make_prompts()
        batches = [models.make_batch()]
        SNIPPET
        assert tokens.equal(models.whole("tuned").generate(**prompts, max_new_tokens=20))
        """,
        ranks=1,
        needs=("transformers",),
    ),
}

TEMPLATES["pipeline.md", "python"] = {
    "split_sequential": Template("""
        import torch
        from torch.nn.functional import mse_loss
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(6)))
        inputs, targets = torch.randn(2, 16, 4)
        batches = [(inputs, targets)] * 3
        first_loss = mse_loss(model(inputs), targets)
        SNIPPET
        assert loss < first_loss
    """),
    "class Eager": Template("""
        import plait.torch, torch
        from plait.torch import Pipeline
        stage, loss_fn = torch.nn.Linear(4, 4), torch.nn.functional.mse_loss
        SNIPPET
        assert pipe.step(*torch.randn(2, 8, 4)).isfinite()
    """),
    "pipe.timeline()": Template("""
        import os, plait, plait.torch, torch
        rank, (inputs, targets) = plait.init().world.rank, torch.randn(2, 4, 4)
        pipe = plait.torch.Pipeline(torch.nn.Linear(4, 4), 2, torch.nn.functional.mse_loss)
        SNIPPET
        assert rank != 0 or os.path.getsize("step.svg")
    """),
    "tied=": Template(
        """
        import plait, torch
        from plait.torch import Pipeline
        world, loss_fn = plait.init().world, torch.nn.functional.mse_loss
        rank, last = world.rank, world.size - 1
        torch.manual_seed(rank)
        stage = torch.nn.Linear(4, 4)
        SNIPPET
        pipe.step(*torch.randn(2, 8, 4))
        gradients = torch.empty(3, 4, 4)
        world.all_gather(gradients, stage.weight.grad)
        assert [each.equal(gradients[0]) for each in gradients] == [True, False, True]
        """,
        ranks=3,
    ),
    "skips=": Template(
        """
        import plait, torch
        from plait.torch import Pipeline
        from torch import nn
        rank, loss_fn = plait.init().world.rank, nn.functional.mse_loss
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        x, y = torch.randn(2, 8, 4)
        SNIPPET
        torch.testing.assert_close(pipe.step(x, y), loss_fn(layers(layers(layers(x))) + x, y))
        """,
        ranks=3,
    ),
}

TEMPLATES["actors.md", "python"] = {
    "graph.source": Template("""
        import numpy as np, plait
        load, model, save = lambda index: np.full(2, index), np.negative, np.sum
        SNIPPET
        if plait.init().world.rank == 1:
            assert results == {"store": list(range(0, -200, -2))}
    """),
}

TEMPLATES["pipeline-sharding.md", "python"] = {
    "fully_shard": Template("""
        import plait.torch, torch
        torch.manual_seed(0)
        stages, loss_fn = [torch.nn.Linear(4, 4) for _ in range(2)], torch.nn.functional.mse_loss
        batches = torch.randn(2, 2, 8, 4)
        expected = loss_fn(stages[1](stages[0](batches[:, 0])), batches[:, 1])
        SNIPPET
        torch.testing.assert_close(loss, expected)
    """),
    "dcp.save": Template("""
        import plait.torch, torch
        torch.distributed.init_process_group("plait")
        torch.manual_seed(torch.distributed.get_rank())
        stage = torch.nn.Linear(4, 4)
        pipe, before = plait.torch.Pipeline(stage), stage.weight.clone()
        optimizer = torch.optim.AdamW(pipe.parameters())
        SNIPPET
        assert stage.weight.equal(before)
    """),
}

TEMPLATES["actors.md", "cpp"] = {
    "graph.source": Template("""
        plait::Context context;
        std::vector<int> values(100);
        int sum = 0;
        const auto load = [&](int index) {
          values[index] = index;
          return plait::Array(std::span(values).subspan(index, 1));
        };
        const auto save = [&](const plait::Array& one) { sum += *static_cast<int*>(one.data()); };
        SNIPPET
        ASSERT_TRUE(sum == (context.world().rank() == 1 ? 4950 : 0));
    """),
}

TEMPLATES["pytorch.md", "python"] = {
    "init_process_group": Template("""
        import torch
        SNIPPET
        assert torch.distributed.get_backend() == "plait"
        torch.distributed.barrier()
    """),
    "compress_hook": Template("""
        import plait.torch, torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        dist.init_process_group("plait")
        model = torch.nn.Linear(4, 1)
        SNIPPET
        model(torch.full((4,), float(dist.get_rank()))).sum().backward()
        assert model.module.weight.grad.tolist() == [[0.5] * 4]
    """),
    "DDPStrategy": Template(
        """
        import lightning
        from lightning.pytorch.strategies import DDPStrategy
        SNIPPET
        assert trainer.strategy.process_group_backend == "plait"
        """,
        needs=("lightning",),
    ),
    "shrink_group": Template(
        """
        import plait.torch, ranks, torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        dist.init_process_group("plait")
        model = torch.nn.Linear(4, 1)

        def train(wrapped):
            if dist.get_rank() == 2:
                ranks.die()
            wrapped(torch.ones(4)).backward()

        SNIPPET
        assert (lost, dist.get_world_size()) == ([2], 2)
        """,
        ranks=3,
        killed=(2,),
    ),
    "plait.torch.process_group": Template("""
        import os, plait.torch, torch, torch.distributed as dist
        from datetime import timedelta
        from torch.nn.parallel import DistributedDataParallel
        rank, size, x, model = int(os.environ["RANK"]), 2, torch.ones(2), torch.nn.Linear(2, 1)
        SNIPPET
        assert x.tolist() == [2, 2]
        group.shutdown()
    """),
    "ProcessGroupPlait": Template(
        """
        import os
        from datetime import timedelta
        os.environ["TORCHFT_USE_OTEL"] = "false"
        SNIPPET
        import torchft.process_group
        assert isinstance(group, torchft.process_group.ProcessGroup)
        """,
        ranks=1,
        needs=("torchft",),
    ),
    "WORLD.abort": Template("""
        import plait.torch, torch.distributed as dist
        dist.init_process_group("plait")
        SNIPPET
    """),
    "init_device_mesh": Template(
        """
        import plait.torch, ranks, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        dist.init_process_group("plait")

        def train(mesh):
            if dist.get_rank() == 3:
                ranks.die()
            for group in 2 * mesh.get_all_groups():
                dist.barrier(group)

        SNIPPET
        assert dist.get_world_size() == 3
        """,
        ranks=4,
        killed=(3,),
    ),
}

# The simulator is not installed. Its own tests make the same calls.
TEMPLATES["testing.md", "cpp"] = {
    "sim::Job": Template(
        """
        #include "simulator/job.h"
        using namespace plait;
        using namespace std::chrono_literals;
        const auto my_program = [](sim::SimRank&) -> sim::SimRank::Program { co_return true; };
        SNIPPET
        """,
        ranks=0,
    ),
}
