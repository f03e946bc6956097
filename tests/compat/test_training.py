"""The accessors of schedulers and data loaders, each against what the library's public interface shows."""

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader

from dist_tiedsave.compat import loaders, schedulers


def test_a_schedulers_formula_and_memory_give_the_rate_that_it_has_set():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.5)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert schedulers.rates_by_formula(scheduler) == [optimizer.param_groups[0]["lr"]] == [0.125]
    schedulers.last_rates(scheduler)[0] = 7.0
    assert scheduler.get_last_lr() == [7.0]
    assert schedulers.rates_by_formula(LambdaLR(optimizer, lambda _: 1.0)) is None


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_prepared_loader_tells_its_passes_and_its_last_batch(dispatch):
    plain = DataLoader(torch.arange(4), batch_size=2)
    prepared = prepare_data_loader(
        plain, torch.device("cpu"), 1, 0, put_on_device=True, dispatch_batches=dispatch, rng_types=[]
    )
    assert (loaders.is_dispatcher(prepared), loaders.fetches_ahead(prepared)) == (dispatch, not dispatch)
    assert not loaders.is_prepared(plain) and loaders.passes_of(plain) is None
    assert loaders.base_of(prepared).dataset is plain.dataset
    assert [loaders.has_handed_over_all(prepared) for _ in prepared] == [False, True]
    assert loaders.passes_of(prepared) == 1
