"""The templates of the parameter server's pages; ../snippet_templates.py explains them."""

from snippet_templates import Template

TEMPLATES = {}

TEMPLATES["parameter-server.md", "python"] = {
    "gradients_of(rows)": Template("""
        import numpy as np, os
        batches = [[1, 2], [2, 1 << 40]]
        gradients_of = np.ones_like
        SNIPPET
        assert job.is_server or (rows[0].mean() < -0.04 and os.listdir("checkpoint"))
    """),
    "hash_keys(": Template("""
        import plait
        SNIPPET
        assert keys.shape == (2, 2) and keys[0, 0] == keys[1, 1] != keys[0, 1]
    """),
}

TEMPLATES["embeddings.md", "python"] = {
    "out.values()": Template(
        """
        import plait.torch, torch
        with plait.ps.init(layout="colocated") as job:
            users, items = job.table("users", dim=4), job.table("items", dim=8)
            SNIPPET
            assert out.values().shape == (2, layer.embedding_dim) == (2, 20)
            assert torch.equal(out["user"], users.pull(torch.tensor([7, 9])))
        """,
        ranks=1,
    ),
    "TableOptimizer(model)": Template(
        """
        import plait.torch, torch
        loader = [(torch.arange(12).view(4, 3), torch.ones(4, 1))] * 3
        loss_fn = torch.nn.functional.mse_loss
        with plait.ps.init(layout="colocated") as job:
            table = job.table("items", dim=4, optimizer=plait.ps.SGD(lr=1))
            model = torch.nn.Sequential(plait.torch.EmbeddingBag(table), torch.nn.Linear(4, 1))
            SNIPPET
            assert (job.steps, round(table.lr, 4)) == (3, 0.81)
        """,
        ranks=1,
    ),
    "EmbeddingBag(table": Template(
        """
        import plait.torch, torch
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel
        losses = []
        loader = [(torch.arange(12).view(4, 3), torch.ones(4, 1))] * 3

        def loss_fn(outputs, targets):
            losses.append(nn.functional.mse_loss(outputs, targets))
            return losses[-1]

        torch.manual_seed(0)
        SNIPPET
        assert job.is_server or losses[-1] < losses[0]
        """,
        ranks=4,
    ),
}

TEMPLATES["parameter-server.md", "cpp"] = {
    "features.start": Template(
        """
        plait::Context context;
        const plait::ps::Job job(context.world(), {.layout = plait::ps::Layout::colocated});
        const auto users = job.table("users", {.dim = 2}), items = job.table("items", {.dim = 3});
        const std::vector<int64_t> ids = {7, 1, 2}, offsets = {0, 1};
        const std::vector<float> gradient_of_pooled(5, 1);
        SNIPPET
        ASSERT_TRUE(pooled.count() == 5 && items.size() == 2);
        """,
        ranks=1,
    ),
    "items.push": Template(
        """
        const std::vector<plait::ps::Key> keys = {1, 2};
        const std::vector<float> gradients(2 * 64, 1);
        SNIPPET
        ASSERT_TRUE(job.is_server() == (context.world().rank() == 0));
        """,
        ranks=3,
    ),
}

TEMPLATES["table-checkpoints.md", "python"] = {
    "delta=True": Template("""
        import plait, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        with plait.ps.init(layout="colocated") as job:
            job.table("items", dim=4).pull([1, 2, 3])
            SNIPPET
            assert (epoch, len(items)) == (1, 3)
    """),
    "follow=True": Template(
        """
        import plait
        with plait.ps.init(layout="colocated") as job:
            expected = job.table("items", dim=4).pull([1, 2, 3])
            job.table("users", dim=2)
            job.save("checkpoint", state={"epoch": 5})
        SNIPPET
        assert (rows == expected).all() and (epoch, both["users"].shape) == (5, (1, 2))
        """,
        ranks=1,
    ),
}

CHECKPOINT_PRELUDE = """
        #include <plait/ps.h>
        plait::Context context;
        plait::ps::Job job(context.world(), {.layout = plait::ps::Layout::colocated});
        const std::vector<plait::ps::Key> keys = {1, 2};
        job.table("items", {.dim = 4}).pull(keys);
"""

TEMPLATES["table-checkpoints.md", "cpp"] = {
    "job.load": Template(f"""{CHECKPOINT_PRELUDE}
        const int epoch = 3;
        SNIPPET
        ASSERT_TRUE(loaded.at("epoch") == "3" && items.size() == 2);
    """),
    "served.pull": Template(f"""{CHECKPOINT_PRELUDE}
        job.save("checkpoint");
        SNIPPET
        ASSERT_TRUE(rows.count() == 8);
    """),
}

TEMPLATES["replicas.md", "python"] = {
    "workers.shrink()": Template(
        """
        import plait.torch, ranks, torch
        from torch.nn.parallel import DistributedDataParallel

        def until_death():
            for step in range(3):
                if step == 1 and job.index == 0:
                    ranks.die()
                yield torch.tensor([[job.index]])

        with plait.ps.init(min_workers=1) as job:
            if job.is_worker:
                table = job.table("items", dim=4)
                model = torch.nn.Sequential(plait.torch.EmbeddingBag(table), torch.nn.Linear(4, 1))
                optimizer, batches = torch.optim.SGD(model.parameters()), until_death()
                SNIPPET
                assert (job.steps, workers.size, job.open_workers()) == (3, 1, [1])
        """,
        ranks=3,
        killed=(1,),
    ),
    "job.copies()": Template("""
        import numpy as np
        batches = [[1, 2], [2, 1 << 40]]
        gradients_of = np.ones_like
        SNIPPET
        assert job.is_server or job.steps == 2
    """),
}
