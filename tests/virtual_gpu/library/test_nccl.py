"""NCCL as rank 0 of four ranks that all hold the same values."""

import pytest

from tests.virtual_gpu.library.processes import run_on_gpu

pytestmark = pytest.mark.cuda


def test_collectives_give_what_equal_ranks_would():
    run_on_gpu(
        """
        import torch
        import torch.distributed as dist

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=4)
        three = dist.new_group([0, 1, 2])
        every_16_bits = torch.arange(-(2**15), 2**15).short()
        for values in (
            torch.tensor([2**60 + 1, -3]),
            torch.tensor([0.1, -2.5]),
            every_16_bits.view(torch.float16),
            every_16_bits.view(torch.bfloat16),
        ):
            total = values.cuda()
            dist.all_reduce(total, group=three)
            torch.testing.assert_close(total.cpu(), 3 * values, rtol=0, atol=0, equal_nan=True)
        assert take_unmodelled_calls() == ["ncclCommInitRank"]

        mine, gathered = torch.tensor([1.0, 2.0]).cuda(), torch.empty(8, device="cuda")
        dist.all_gather_into_tensor(gathered, mine)
        assert gathered.tolist() == [1, 2] * 4
        for op, expected in ("SUM", [4, 8]), ("AVG", [1, 2]), ("PRODUCT", [1, 16]):
            dist.reduce_scatter_tensor(mine, gathered, getattr(dist.ReduceOp, op))
            assert mine.tolist() == expected
        dist.reduce_scatter_tensor(mine, gathered, dist._make_nccl_premul_sum(0.5))
        assert mine.tolist() == [2, 4]
        splits = [1, 3, 2, 2]
        dist.all_to_all_single(gathered, torch.arange(8.0).cuda(), splits, splits)
        assert gathered.tolist() == list(range(8))
        assert take_unmodelled_calls() == ["ncclCommInitRank"]

        dist.broadcast(mine, src=1)
        assert mine.tolist() == [2, 4]
        assert take_unmodelled_calls() == ["ncclBroadcast"]
        dist.destroy_process_group()
        """
    )
