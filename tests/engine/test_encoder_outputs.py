import random

import torch

from admission.engine.worker.encoder_outputs import EncoderOutputs


def test_outputs_keep_their_values_as_others_come_and_go():
    cache, rng = EncoderOutputs(torch.device("cpu"), torch.float32), random.Random(0)
    cache["dummy"] = torch.zeros(100, 4)
    cache.clear()
    assert cache.allocate()
    expected = {}
    for step in range(300):
        new = {(step, i): torch.rand(rng.randint(0, 30), 4) for i in range(2)}
        while sum(map(len, (expected | new).values())) > 100:
            name = rng.choice(list(expected))
            del expected[name], cache[name]
        expected |= new
        cache.update(zip(new, new.values(), strict=True))
        assert cache.keys() == expected.keys()
        assert all(cache[name].equal(output) for name, output in expected.items())
        assert len({t.untyped_storage().data_ptr() for t in cache.values()}) == 1

    for odd in torch.rand(500, 4), torch.rand(1, 4).double():
        cache["odd"] = odd
        assert cache["odd"] is odd
