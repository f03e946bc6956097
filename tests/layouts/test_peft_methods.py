"""Every method in PEFT's table, judged by PEFT's own writer and by the unbroken run."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import dist_tiedsave as dts
from tests.support import engines, models, peft_methods, training
from tests.support.models import assert_same, stock_read, weights
from tests.support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore")

VARIANTS = {
    "vblora top k": ("vblora", {"save_only_topk_weights": True}),
    "vera without projections": ("vera", {"save_projection": False}),
    "prefix with a projection": ("prefix_tuning", {"prefix_projection": True, "encoder_hidden_size": 5}),
    "p_tuning with an lstm": ("p_tuning", {"encoder_reparameterization_type": "LSTM", "encoder_dropout": 0.5}),
    "pruned adalora": ("adalora", {}),
}
CASES = {method: (method, {}) for method in peft_methods.METHODS} | VARIANTS
# The file has the encoder's output and not the encoder, so it fits only a model that was loaded for inference.
ENCODED = ["cpt", "p_tuning", "prefix with a projection", "p_tuning with an lstm"]


def build(case, seed=0, *, random_seed=0):
    """`seed` sets the trainable values. `random_seed` sets what the method draws for itself."""
    method, options = CASES[case]
    config, base = peft_methods.config(method), models.llama()
    vars(config).update(options)
    torch.manual_seed(random_seed)
    model = peft.get_peft_model(base, config).train()
    generator = torch.Generator().manual_seed(seed)
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.add_(torch.randint(-31, 32, param.shape, generator=generator) / 512)
    if case == "pruned adalora" and seed == 0:
        training_step(method, model, 0).backward()
        model.base_model.update_and_allocate(config.total_step - config.tfinal - 1)
        model.zero_grad()
        assert not all(all(kept) for kept in config.rank_pattern.values())
    return model


def training_step(method, model, step, rank=0, ranks=1):
    batch = training.batch(step, rank, ranks)
    return model(**batch, **peft_methods.extra_inputs(method, len(batch["labels"]))).loss


def files(folder):
    """The tensors, the parsed configs and the text in a folder."""
    found = {}
    for path in folder.rglob("*"):
        if path.suffix == ".json" and path.name != "tiedsave.json":
            config = json.loads(path.read_text())
            found[path.relative_to(folder)] = {k: sorted(v) if isinstance(v, list) else v for k, v in config.items()}
        elif path.suffix == ".md":
            found[path.relative_to(folder)] = path.read_text()
        elif path.suffix == ".safetensors":
            tensors = stock_read(path.parent).items()
            found[path.relative_to(folder)] = {name: (value.dtype, value.tolist()) for name, value in tensors}
    return found


@pytest.mark.parametrize("case", CASES)
def test_the_folder_is_pefts_and_saving_changes_nothing(tmp_path, case):
    model = build(case)
    before, config, random_state = weights(model), repr(model.peft_config), torch.get_rng_state()
    dts.save_model(model, tmp_path / "ours")
    assert_same(weights(model), before)
    assert repr(model.peft_config) == config and torch.equal(torch.get_rng_state(), random_state)
    with torch.no_grad():  # or an LSTM takes another kernel, with another last bit
        model.eval().save_pretrained(tmp_path / "stock")
    assert files(tmp_path / "ours") == files(tmp_path / "stock")


@pytest.mark.parametrize("case", [case for case in CASES if case not in ENCODED])
def test_load_model_takes_back_pefts_folder(tmp_path, case):
    model, target = build(case), build(case, seed=1)
    model.save_pretrained(tmp_path)
    dts.load_model(target, tmp_path)
    # These two files hold the adapter in another form, which rounds differently.
    tolerance = 1e-6 if case in ("vblora top k", "pruned adalora") else 0
    method = CASES[case][0]
    torch.testing.assert_close(
        peft_methods.logits(method, target), peft_methods.logits(method, model), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("case", ENCODED)
def test_an_encoded_prompt_loads_for_inference_and_is_refused_for_training(tmp_path, case):
    model = build(case).eval()
    dts.save_model(model, tmp_path / "out")
    build(case, seed=1).save_pretrained(tmp_path / "other")
    target = peft.PeftModel.from_pretrained(models.llama(), tmp_path / "other")
    dts.load_model(target, tmp_path / "out")
    assert torch.equal(models.logits(target), models.logits(model))
    with pytest.raises(dts.MismatchError, match="Missing: prompt_encoder"):
        dts.load_model(build(case, seed=1), tmp_path / "out")


def test_a_pruned_adalora_is_loaded_where_the_live_pattern_will_look_for_it(tmp_path):
    model = build("pruned adalora")
    model.save_pretrained(tmp_path / "first")
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.add_(1)
    dts.load_model(model, tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    assert_same(stock_read(tmp_path / "second"), stock_read(tmp_path / "first"))


def adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_adalora_resumes_before_while_and_after_it_prunes(tmp_path, ranks):
    def trained(first):
        torch.manual_seed(first)
        schedule = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 3, "total_step": 9, "deltaT": 2}
        model = peft.get_peft_model(models.llama(), peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], **schedule))
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
        optimizer, losses = adamw(model), []
        checkpointer = dts.Checkpointer(tmp_path / str(first), {"model": wrapped, "optimizer": optimizer})
        if first:
            checkpointer.resume(tmp_path / f"0/checkpoint-{first}")
        for step in range(first, 9):
            loss = wrapped(**training.batch(step, dist.get_rank() if ranks > 1 else 0, ranks)).loss
            loss.backward()
            optimizer.step()
            model.base_model.update_and_allocate(step)
            optimizer.zero_grad()
            losses.append(loss.item())
            if not first and step + 1 in (1, 5, 7):
                checkpointer.save(step + 1)
        return losses, weights(model)

    def work(rank):
        if ranks > 1:
            dist.init_process_group("gloo")
        unbroken, final = trained(0)
        for first in (1, 5, 7):
            losses, found = trained(first)
            assert losses == unbroken[first:]
            assert_same(found, final)

    run(work, ranks)


def last_losses(engine, case, folder, *, resumes):
    """Those of steps 2 and 3. A run that resumes is built from other random numbers, as a new process would be."""
    if engine in engines.ZERO:
        AcceleratorState._reset_state()  # DeepSpeed's plugin can be given to a process's first Accelerator only
    accelerator = Accelerator(cpu=True) if engine == "single" else engines.start(engine)
    dts.register(accelerator)
    model, optimizer = engines.prepare(accelerator, engine, build(case, int(resumes), random_seed=int(resumes)), adamw)
    if resumes:
        accelerator.load_state(folder)
    losses = []
    for step in range(2 if resumes else 0, 4):
        if step == 2 and not resumes:
            accelerator.save_state(folder)
        loss = training_step(CASES[case][0], model, step, accelerator.process_index, accelerator.num_processes)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[-2:]


def not_exact(engine, cases, root):
    """The cases in which the resumed run parts from the unbroken one."""
    engines.start_process_group(engine)
    return [
        case
        for case in cases
        if last_losses(engine, case, root / case, resumes=False) != last_losses(engine, case, root / case, resumes=True)
    ]


def test_every_method_resumes_exactly(tmp_path):
    assert run(lambda rank: not_exact("single", CASES, tmp_path), 1) == [[]]


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_methods_with_computed_or_frozen_tensors_resume_from_shards(tmp_path, engine):
    cases = [case for case in ("cartridge", "shira") if case in CASES]  # PEFT 0.18 has no cartridge
    assert run(lambda rank: not_exact(engine, cases, tmp_path)) == [[], []]


def test_load_model_takes_the_indices_that_shira_drew(tmp_path):
    def shira(seed):
        config = peft.ShiraConfig(r=2, target_modules=["q_proj"], random_seed=seed, init_weights=False)
        return peft.get_peft_model(models.llama(), config)

    model, target = shira(0), shira(1)
    dts.save_model(model, tmp_path)
    dts.load_model(target, tmp_path)
    assert torch.equal(models.logits(target), models.logits(model))


def test_an_adaption_prompt_that_is_not_active_is_saved_and_stays_inactive(tmp_path):
    model = build("adaption_prompt")
    model.add_adapter("second", peft_methods.config("adaption_prompt"))
    model.set_adapter("default")
    before = weights(model)
    dts.save_model(model, tmp_path / "ours")
    assert_same(weights(model), before)
    model.save_pretrained(tmp_path / "stock")
    assert files(tmp_path / "ours") == files(tmp_path / "stock")
