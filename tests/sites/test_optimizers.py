"""`Gossip` with optimizers that keep a copy of the weights or wrap another, at two sites in the made-up world."""

import copy
import inspect

import pytest
import torch
from sites import optimizers
from sites.optimizers import LR, weights_of
from sites.setting import results, shard, write_sites
from sites.world import World
from torch.nn.functional import mse_loss
from torch.optim import SGD

import thinwire as tw
from thinwire.frontends.point_copies import PointCopies
from thinwire.frontends.rehearsal import rehearse
from thinwire.frontends.wrappers import innermost

SMOOTH = {"local_steps": 3, "compressor": "none", "consensus_step": 0.8}
CLOSE = {"rtol": 1e-9, "atol": 1e-12}


def sgd(model):
    return SGD(model.parameters(), LR)


def of_class(cls, **settings):
    return lambda model: cls(model.parameters(), **settings)


LIKE_SGD = {
    "master in the state": of_class(optimizers.MasterInState),
    "masters in a list": of_class(optimizers.MastersInList),
    "flat master": optimizers.FlatMaster,
    "anchored": of_class(optimizers.Anchored),
    "wrapper": lambda model: optimizers.Wrapper(sgd(model)),
    "wrappers around a master": lambda model: optimizers.PlainWrapper(
        optimizers.Wrapper(optimizers.MasterInState(model.parameters()))
    ),
}


def make_model(seed, is_zero=False):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = torch.nn.Linear(4, 1, dtype=torch.float64)
    for weight in model.parameters() if is_zero else ():
        weight.detach().zero_()
    return model


def point(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def take_steps(model, optimizer, agent, steps, step=None):
    inputs, targets = shard(agent)
    for _ in range(steps):
        model.zero_grad()
        mse_loss(model(inputs), targets).backward()
        (step or optimizer.step)()


@pytest.fixture
def at_two_sites(monkeypatch, tmp_path):
    """Runs `script(site)` at both, in a new world each time, and returns their processes."""
    path = write_sites(tmp_path, {"a": [], "b": ["a"]})

    def run(script, starts=(("a", 0), ("b", 0))):
        def program(name):
            with tw.Site(path, name, patience=2) as site:
                return script(site)

        world = World()
        world.serve_sites(monkeypatch)
        processes = [world.start(name, lambda name=name: program(name), at) for name, at in starts]
        world.run()
        return processes

    return run


def training(make, is_zero=False, **settings):
    """A script whose sites start from other weights. It returns them before and after `finish`, and some steps on."""

    def script(site):
        model = make_model(site.agent, is_zero)
        optimizer = make(model)
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH | settings)
        take_steps(model, optimizer, site.agent, 13)
        own = point(model)
        gossip.finish()
        mean = point(model)
        take_steps(model, optimizer, site.agent, 4)
        return own, mean, point(model)

    return script


@pytest.mark.parametrize("settings", [{}, {"lag": 1, "outer_momentum": 0.4, "tracking": False}])
@pytest.mark.parametrize("kind", LIKE_SGD)
def test_the_start_the_rounds_and_the_mean_all_hold(at_two_sites, kind, settings):
    expected = results(*at_two_sites(training(sgd, **settings)))
    found = results(*at_two_sites(training(LIKE_SGD[kind], **settings)))
    torch.testing.assert_close(found, expected, **CLOSE)


def test_a_start_at_zero_is_not_taken_for_a_moment(at_two_sites):
    expected = results(*at_two_sites(training(sgd, is_zero=True)))
    found = results(*at_two_sites(training(LIKE_SGD["anchored"], is_zero=True)))
    torch.testing.assert_close(found, expected, **CLOSE)


def test_outer_momentum_holds_at_a_single_site():
    def train(make):
        model = make_model(0)
        optimizer = make(model)
        tw.Gossip(model, optimizer, tw.ring(1), local_steps=2, outer_momentum=0.5)
        take_steps(model, optimizer, 0, 9)
        return point(model)

    torch.testing.assert_close(train(LIKE_SGD["master in the state"]), train(sgd), **CLOSE)


def test_a_master_keeps_the_digits_that_the_weights_lack():
    model = make_model(0).bfloat16()
    optimizer = optimizers.MasterInState(model.parameters(), lr=1e-5)
    tw.Gossip(model, optimizer, tw.ring(1), local_steps=2, outer_momentum=0.5)
    start = model.weight.detach().double()
    for _ in range(10):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    torch.testing.assert_close(optimizer.state[model.weight]["master"], start - 1e-4, **CLOSE)


@pytest.mark.parametrize("kind", ["masters in a list", "anchored"])
def test_a_site_that_returns_keeps_its_neighbours_point(at_two_sites, kind):
    def points_of_the_returner(make):
        lives = []

        def script(site):
            lives.append(site.agent)
            is_returning = len(lives) == 3
            model = make_model(len(lives))
            optimizer = make(model)
            tw.Gossip(model, optimizer, site, **SMOOTH)
            if site.agent == 1 and not is_returning:
                return take_steps(model, optimizer, 1, 6)
            points = []
            while site.step < 30:
                take_steps(model, optimizer, site.agent, 1)
                points.append(point(model))
            return points

        return results(*at_two_sites(script, [("a", 0), ("b", 0), ("b", 20)]))[2]

    expected = points_of_the_returner(sgd)
    assert 0 < len(expected) < 30
    torch.testing.assert_close(points_of_the_returner(LIKE_SGD[kind]), expected, **CLOSE)


@pytest.mark.parametrize("loads_optimizer_first", [False, True])
def test_a_loaded_copy_is_known_and_stays_with_its_saved_weights(at_two_sites, loads_optimizer_first):
    def saving(site):
        model = make_model(site.agent)
        optimizer = optimizers.Anchored(model.parameters())
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH)
        take_steps(model, optimizer, site.agent, 60)
        return copy.deepcopy([optimizer.state_dict(), gossip.state_dict()])

    def resuming(site, make):
        model = make_model(site.agent)
        optimizer = make(model)
        optimizer_state, gossip_state = copy.deepcopy(saved[site.agent])
        has_copy = isinstance(optimizer, optimizers.Anchored)
        if has_copy and loads_optimizer_first:
            optimizer.load_state_dict(optimizer_state)
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH)
        if has_copy and not loads_optimizer_first:
            optimizer.load_state_dict(optimizer_state)
        gossip.load_state_dict(gossip_state)
        take_steps(model, optimizer, site.agent, 10)
        return point(model)

    saved = results(*at_two_sites(saving))
    expected = results(*at_two_sites(lambda site: resuming(site, sgd)))
    found = results(*at_two_sites(lambda site: resuming(site, LIKE_SGD["anchored"])))
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("finishes_in_eval_mode", [False, True])
def test_schedule_free_sites_evaluate_one_model(at_two_sites, finishes_in_eval_mode):
    def script(site):
        model = make_model(site.agent)
        optimizer = optimizers.ScheduleFree(model.parameters())
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH)
        take_steps(model, optimizer, site.agent, 13)
        if finishes_in_eval_mode:
            optimizer.eval()
        own = point(model)
        gossip.finish()
        if not finishes_in_eval_mode:
            optimizer.eval()
        return own, point(model)

    owns, ends = zip(*results(*at_two_sites(script)), strict=True)
    assert torch.equal(*ends)
    torch.testing.assert_close(ends[0], torch.stack(owns).mean(0), **CLOSE)


@pytest.mark.parametrize("is_given", [True, False])
def test_slow_weights_do_not_pull_a_round_back(at_two_sites, is_given):
    """With `alpha = 0` all of the sites' own steps are dropped, so what remains is the rounds' work."""

    def script(site):
        model = make_model(0)
        inner = sgd(model)
        optimizer = optimizers.Lookahead(inner, alpha=0)
        tw.Gossip(model, optimizer if is_given else inner, site, **SMOOTH)
        take_steps(model, optimizer, site.agent, 4)
        return point(model)

    def own_steps(agent):
        model = make_model(0)
        take_steps(model, sgd(model), agent, 3)
        return point(model)

    flow = 0.8 / 2 * (own_steps(1) - own_steps(0))
    start = point(make_model(0))
    torch.testing.assert_close(results(*at_two_sites(script)), [start + flow, start - flow], **CLOSE)


@pytest.mark.parametrize("kind", ["wrapper", "ASGD"])
def test_an_average_of_the_weights_does_not_drift_and_ends_as_the_mean(at_two_sites, kind):
    def script(site):
        model = make_model(site.agent)
        if kind == "ASGD":
            optimizer = torch.optim.ASGD(model.parameters(), 0.1, t0=50)
        else:
            optimizer = optimizers.Averaging(SGD(model.parameters(), 0.1))
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH, tracking=False)
        take_steps(model, optimizer, site.agent, 150)
        average = optimizer.state[model.weight]["ax"] if kind == "ASGD" else optimizer.average[0]
        gap = (average - model.weight).norm() / model.weight.norm()
        gossip.finish()
        return gap, torch.equal(average, model.weight)

    for gap, is_at_the_mean in results(*at_two_sites(script)):
        assert gap < 0.5
        assert is_at_the_mean


PYTORCHS = [cls for cls in vars(torch.optim).values() if inspect.isclass(cls) and cls is not torch.optim.Optimizer]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cls", PYTORCHS)
def test_no_round_touches_the_state_of_pytorchs_optimizers(cls, dtype):
    weight = torch.nn.Parameter(torch.ones(3, 3, dtype=dtype))
    wanted = {"lr": 1.0, "weight_decay": 1.0, "momentum": 0.9, "initial_accumulator_value": 1.0, "maximize": True}
    optimizer = cls([weight], **{key: wanted[key] for key in wanted if key in inspect.signature(cls).parameters})
    generator_before = torch.get_rng_state()
    findings = rehearse(optimizer)
    assert findings.copies == findings.passive == ({"state.ax"} if cls is torch.optim.ASGD else set())
    assert findings.others or cls is torch.optim.SparseAdam
    assert not findings.tunes_step_size
    assert torch.equal(torch.get_rng_state(), generator_before)


class AdamOfModel(torch.optim.Adam):
    """No stand-in can be made of it."""

    def __init__(self, model):
        super().__init__(model.parameters())


@pytest.mark.parametrize("make", [of_class(SGD, momentum=0.01, weight_decay=1.0), AdamOfModel])
def test_moments_and_counters_that_look_like_the_weights_are_left_alone(make):
    model = make_model(0)
    model.bias.detach().fill_(1)
    optimizer = make(model)
    copies = PointCopies(optimizer, rehearse(optimizer))
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with copies.carrying():
        for weight in model.parameters():
            weight.detach().add_(1)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (of_class(optimizers.ScaledCopy), "ScaledCopy computes the weights from its own state"),
        (of_class(optimizers.FromZero), "FromZero computes the weights from its own state"),
        (of_class(optimizers.SelfTuning, measures=False), "Use an optimizer with a learning rate"),
        (of_class(optimizers.SelfTuning, measures=True), "explodes under tracking. Set tracking=False"),
        (optimizers.Both, "give each of them its own Gossip"),
    ],
)
def test_what_cannot_work_is_refused_at_once(at_two_sites, make, words):
    def script(site):
        model = make_model(0)
        tw.Gossip(model, make(model), site)

    errors = [process.error for process in at_two_sites(script)]
    assert all(errors)
    assert any(isinstance(error, tw.InputError) and words in str(error) for error in errors)


def test_a_start_that_only_measures_the_way_stays_where_it_is(at_two_sites):
    def script(site):
        model = make_model(site.agent)
        optimizer = optimizers.SelfTuning(model.parameters(), measures=True)
        tw.Gossip(model, optimizer, site, **SMOOTH, tracking=False)
        take_steps(model, optimizer, site.agent, 30)
        return optimizer.state[model.weight]["start"]

    for start in results(*at_two_sites(script)):
        assert torch.equal(start, make_model(0).weight)


RESETTABLE = LIKE_SGD | {
    "schedule-free": of_class(optimizers.ScheduleFree),
    "lookahead": lambda model: optimizers.Lookahead(torch.optim.Adam(model.parameters())),
    "self-tuning": of_class(optimizers.SelfTuning, measures=True),
    **{name: of_class(getattr(torch.optim, name)) for name in ("AdamW", "Adagrad", "ASGD", "NAdam", "Rprop")},
}


@pytest.mark.parametrize("kind", RESETTABLE)
def test_a_reset_optimizer_steps_as_a_new_one(kind):
    model = make_model(0)
    optimizer = RESETTABLE[kind](model)
    copies = PointCopies(optimizer, rehearse(innermost(optimizer)))

    def watched_step():
        copies.before_step()
        optimizer.step()
        copies.after_step()

    take_steps(model, optimizer, 0, 4, watched_step)
    model.bias.detach().fill_(torch.nan)
    take_steps(model, optimizer, 0, 4, watched_step)
    new_model = make_model(1)
    model.load_state_dict(new_model.state_dict())
    copies.reset_optimizer()
    take_steps(model, optimizer, 0, 9)
    take_steps(new_model, RESETTABLE[kind](new_model), 0, 9)
    torch.testing.assert_close(point(model), point(new_model), **CLOSE)


def replay(optimizer):
    """A step with no hook, as a CUDA graph replays it."""
    return lambda: type(optimizer).step.__wrapped__(optimizer)


@pytest.mark.parametrize(
    ("cls", "seen_before", "seen_after", "words"),
    [
        (SGD, 0, 0, "the weights have moved, but Gossip saw no step"),
        (torch.optim.AdamW, 3, 0, "took 5 steps that Gossip did not see"),
        (torch.optim.AdamW, 1, 2, "took 5 steps that Gossip did not see"),
    ],
)
def test_steps_that_no_hook_saw_are_an_error(at_two_sites, cls, seen_before, seen_after, words):
    def script(site):
        model = make_model(0)
        optimizer = cls(model.parameters(), LR)
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH)
        take_steps(model, optimizer, site.agent, seen_before)
        take_steps(model, optimizer, site.agent, 5, replay(optimizer))
        with pytest.raises(tw.InputError, match=words):
            take_steps(model, optimizer, site.agent, seen_after) if seen_after else gossip.finish()

    results(*at_two_sites(script))


def test_a_state_that_is_loaded_later_is_not_taken_for_unseen_steps(at_two_sites):
    def script(site):
        model = make_model(0)
        earlier = torch.optim.AdamW(model.parameters())
        take_steps(model, earlier, site.agent, 20)
        optimizer = torch.optim.AdamW(model.parameters())
        gossip = tw.Gossip(model, optimizer, site, **SMOOTH)
        take_steps(model, optimizer, site.agent, 2)
        optimizer.load_state_dict(earlier.state_dict())
        take_steps(model, optimizer, site.agent, 5)
        gossip.finish()
        return point(model)

    assert torch.equal(*results(*at_two_sites(script)))


def test_a_step_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    model = make_model(0)
    optimizer = sgd(model)
    tw.Gossip(model, optimizer, tw.ring(1), outer_momentum=0.5)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(tw.InputError, match="being captured"):
        take_steps(model, optimizer, 0, 1)
    assert torch.equal(weights_of(optimizer)[0], make_model(0).weight)
