import torch
from hypothesis import given
from hypothesis import strategies as st

from rig.layouts import DEEPSEEK
from seatrial.distributed.mesh import Axis, Split
from seatrial.distributed.pieces import Piece
from seatrial.model.decoder import Decoder
from seatrial.model.parameters import local_parameters, tensor_sizes


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 36), st.integers(0, 36))
def test_a_run_of_elements_is_at_most_three_rectangles_in_order(rows, columns, start, stop):
    whole = torch.arange(100).view(10, 10)
    outer, stop = Piece("w", range(2, 2 + rows), range(3, 3 + columns)), min(stop, rows * columns)
    pieces = [*outer.cut(start, stop)]
    found = [n for one in pieces for n in whole[one.within(Piece.whole("w", [10, 10]))].flatten()]
    assert len(pieces) <= 3
    assert found == whole[2 : 2 + rows, 3 : 3 + columns].flatten()[start:stop].tolist()


@given(st.integers(1, 7), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2]))
def test_the_ranks_pieces_cover_each_tensor_once(zero_ranks, tensor_ranks, expert_ranks):
    shape = DEEPSEEK.model_copy(update={"layers": 2})
    counts = {
        name: torch.zeros(Piece.whole(name, size).size)
        for name, size in tensor_sizes(shape).items()
    }
    for tensor, expert in ((t, e) for t in range(tensor_ranks) for e in range(expert_ranks)):
        split = Split(tensor=Axis(tensor, tensor_ranks), expert=Axis(expert, expert_ranks))
        for local in local_parameters(Decoder(shape, split)):
            if (local.shard or not tensor) and (local.is_expert or not expert):
                each = -(-local.size.numel() // zero_ranks)
                for start in range(0, each * zero_ranks, each):
                    for (name, rows, columns), _ in local.pieces(torch.empty(each), start):
                        counts[name][rows.start : rows.stop, columns.start : columns.stop] += 1
    assert all(count.eq(1).all() for count in counts.values())
