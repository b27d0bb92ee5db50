"""Trials of ingredients on MinAtar. Its argument is JSON: [name, settings that differ from BASE, game, seed]."""

import sys, time, json, os, numpy as np, torch as th
from torch import nn
import sb3_dqv
from sb3_dqv import DQVMax, DQV, DeepQ
from sb3_dqv.policies import CnnPolicy
from sb3_dqv.networks.architectures import Planes
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.env_util import make_vec_env

th.set_num_threads(1)


class Seq(BaseFeaturesExtractor):
    def __init__(s, space, spec):
        L = [Planes(space.shape)]
        c = space.shape[2]
        for x in spec:
            if x == "p":
                L.insert(len(L) - 1, nn.MaxPool2d(2, ceil_mode=True))
            elif x == "n":
                L.insert(len(L) - 1, nn.GroupNorm(1, c))
            elif x == "g":
                L.insert(len(L) - 1, nn.MaxPool2d(nn.Sequential(*L)(th.zeros(1, *space.shape)).shape[2]))
            else:
                L += [nn.Conv2d(c, *x), nn.ReLU()]
                c = x[0]
        n = nn.Sequential(*L, nn.Flatten())
        super().__init__(space, n(th.zeros(1, *space.shape)).shape[1])
        s.n = n

    def forward(s, x):
        return s.n(x)


class Two(BaseFeaturesExtractor):
    "flat branch + pooled branch"

    def __init__(s, space, spec):
        a, b = Seq(space, spec[0]), Seq(space, spec[1])
        super().__init__(space, a.features_dim + b.features_dim)
        s.a, s.b = a, b

    def forward(s, x):
        return th.cat([s.a(x), s.b(x)], 1)


class Lab(DQVMax):
    c = {}

    def targets(s, nets, b):
        c = s.c
        rule = c["rule"]
        al = c["al"]
        qs = None
        if rule == "max":
            q, v = super().targets(nets, b)
        else:
            qs = nets.q_net_target(b.states)
            q = b.backup(nets.v_net(b.next_states))
            v = qs.amax(1, keepdim=True) if rule == "vmax" else qs.gather(1, b.actions)
        if al:
            qs = nets.q_net_target(b.states) if qs is None else qs
            q = q + al * (qs.gather(1, b.actions) - qs.amax(1, keepdim=True)).clamp_(min=-c["clip"])
        return q, v

    def v_loss(s, v, t, b):
        if s.c["ex"] == 0.5:
            return super().v_loss(v, t, b)
        e = t - v
        return th.where(e > 0, 2 * s.c["ex"], 2 - 2 * s.c["ex"]) * e * e


class Online:
    def q_loss(s, x, t, b):
        qs = x.detach()
        return super().q_loss(
            x, t + s.c["al"] * (qs.gather(1, b.actions) - qs.amax(1, keepdim=True)).clamp_(min=-s.c["clip"]), b
        )


class OnMax(Online, DQVMax):
    pass


class OnV(Online, DQV):
    pass


class LabV(DQV):
    target_of = ("q_net", "v_net")

    def targets(s, nets, b):
        q, v = super().targets(nets, b)
        qs = nets.q_net_target(b.states)
        return q + s.c["al"] * (qs.gather(1, b.actions) - qs.amax(1, keepdim=True)).clamp_(min=-s.c["clip"]), v


class LabQ(DeepQ):
    def targets(s, nets, b):
        (q,) = super().targets(nets, b)
        if s.c["al"]:
            qs = nets.q_net_target(b.states)
            q = q + s.c["al"] * (qs.gather(1, b.actions) - qs.amax(1, keepdim=True)).clamp_(min=-s.c["clip"])
        return (q,)


class Dist(DQVMax):
    def ex(s, x):
        x = x.view(len(x), -1, s.N)
        return x.mean(2) if s.kind == "qr" else x.softmax(2) @ s.z

    def widen(s, kind, N):
        s.kind, s.N = kind, N
        p = s.policy
        for n in (p.q_net, p.v_net, p.q_net_target):
            n.head[-1] = nn.Linear(n.head[-1].in_features, n.head[-1].out_features * N)
        s.edges = th.linspace(-2, 30, N + 1)
        s.z = (s.edges[1:] + s.edges[:-1]) / 2
        s.sig = 0.75 * 32 / N * 2**0.5
        s.taus = (th.arange(N) + 0.5) / N
        if kind == "hl":
            for n in (p.q_net, p.v_net):
                n.head[-1].bias.data.view(-1, N)[:] = -(s.z.abs()).clamp(max=8)
        p.q_net_target.load_state_dict(p.q_net.state_dict())
        p._make_optimizers(s.learning_rate)
        old = s.learner.values
        s.learner.values = lambda *a: s.ex(th.from_numpy(old(*a))).numpy()

    def targets(s, nets, b):
        q, v = nets.q_net_target(b.next_states), nets.v_net(b.next_states)
        if s.kind == "hl":
            return b.backup(s.ex(v)), b.backup(s.ex(q).amax(1))
        q = q.view(len(q), -1, s.N)
        return b.backup(v), b.backup(q[th.arange(len(q)), q.mean(2).argmax(1)])

    def v_loss(s, x, t, b):
        if s.kind == "hl":
            c = th.erf((s.edges - t.clamp(max=29)) / s.sig).diff(dim=1)
            return nn.functional.cross_entropy(x, c / c.sum(1, keepdim=True), reduction="none")
        with th.no_grad():
            e = t[:, None, :] - x[:, :, None]
            g = -((s.taus[:, None] - (e < 0).float()).abs() * e.clamp(-1, 1)).mean(2)
        return (g * x).sum(1)

    def q_loss(s, x, t, b):
        return s.v_loss(x.view(len(x), -1, s.N)[th.arange(len(x)), b.actions[:, 0]], t, b)


class Muon(th.optim.Optimizer):
    def __init__(s, params, lr, mult=1.0, wd=0.0, mom=0.9, ns=4, eps=1e-8):
        params = list(params)
        super().__init__(params, dict(lr=lr))
        s.k = (mult, wd, mom, ns)
        s.m = [p for p in params[:-2] if p.dim() > 1]
        s.adam = th.optim.Adam([p for p in params if not any(p is q for q in s.m)], lr, fused=True, eps=eps)
        s.b = [th.zeros_like(p) for p in s.m]

    @th.no_grad()
    def step(s):
        lr = s.adam.param_groups[0]["lr"] = s.param_groups[0]["lr"]
        s.adam.step()
        mult, wd, mom, ns = s.k
        for p, b in zip(s.m, s.b):
            b.lerp_(p.grad, 1 - mom)
            X = p.grad.lerp(b, mom).flatten(1)
            T = X.shape[0] > X.shape[1]
            X = X.T if T else X
            R = X @ X.T
            n = R.trace() + 1e-20
            R /= n
            Q = None
            for i in range(ns):
                Z = th.addmm(R, R, R, beta=-4.775, alpha=2.0315)
                Z.diagonal().add_(3.4445)
                Q = Z if Q is None else Z @ Q
                if i < ns - 1:
                    R = Z @ R @ Z
            X = (Q / n.sqrt()) @ X
            if wd:
                p.mul_(1 - lr * wd)
            p.add_((X.T if T else X).reshape(p.shape), alpha=-lr * mult * 0.2 * max(X.shape) ** 0.5)


BASE = dict(
    algo="max",
    rule="max",
    al=0,
    clip=1,
    ex=0.5,
    net=[[16, 3]],
    arch=[128],
    ln=True,
    adv=False,
    he=True,
    opt="adam",
    ok={},
    steps=300000,
    n_envs=16,
    epsf=0.2,
    learning_rate=1e-3,
    lr_final_fraction=0.05,
    batch_size=64,
    train_freq=1,
    buffer_size=100000,
    learning_starts=2000,
    target_update_interval=1000,
    exploration_initial_eps=1.0,
    exploration_final_eps=0.01,
    scale_rewards=True,
)


def make(cfg, game, seed):
    c = {**BASE, **cfg}
    own = {k: c.pop(k) for k in list(BASE)[:15]}
    dist = c.pop("dist", None)
    k = c.pop("k", 0)
    G = c.pop("G", 1)
    if k:
        from sb3_dqv.learning.cpu import steps

        own["adv"] = True

        def advantages(x, taped):
            y = x[:, 1:] / k + (G * x[:, :1] - x[:, 1:].mean(axis=1, keepdims=True) / k)
            return y, lambda g: (np.hstack([G * g.sum(axis=1, keepdims=True), (g - g.mean(axis=1, keepdims=True)) / k]),)

        steps.advantages = advantages
    pk = dict(
        features_extractor_class=Two if isinstance(own["net"][0][0], list) else Seq,
        features_extractor_kwargs=dict(spec=own["net"]),
        net_arch=own["arch"],
        layer_norm=own["ln"],
        advantage_head=own["adv"],
        he_init=own["he"],
        optimizer_class={"adam": th.optim.Adam, "adamw": th.optim.AdamW, "muon": Muon}[own["opt"]],
        optimizer_kwargs=own["ok"],
        **c.pop("pk", {}),
    )
    env = make_vec_env(f"MinAtar/{game}-v1", own["n_envs"], seed)
    cls = {"max": Lab, "q": LabQ, "dqv": DQV, "dqval": LabV, "onmax": OnMax, "onv": OnV}[own["algo"]]
    cls.c = own
    m = (Dist if dist else cls)("CnnPolicy", env, policy_kwargs=pk, seed=seed, exploration_fraction=own["epsf"], **c)
    if dist:
        m.widen(*dist)
    return m, own


def run(name, cfg, game, seed):
    m, own = make(cfg, game, seed)
    N = own["steps"]
    eps = []

    class B(list):
        maxlen = 100

    old = m._update_info_buffer

    def upd(infos, dones):
        for i in np.flatnonzero(dones):
            eps.append((m.num_timesteps, infos[i]["episode"]["r"]))

    m._update_info_buffer = upd
    t = time.process_time()
    m.learn(N, log_interval=None)
    t = time.process_time() - t
    e = np.array(eps)
    part = np.minimum(e[:, 0] * 10 // N, 9)
    curve = [round(float(e[part == i, 1].mean()), 2) if (part == i).any() else None for i in range(10)]
    open("minatar_trials.jsonl", "a").write(
        json.dumps(dict(name=name, cfg=cfg, game=game, seed=seed, t=round(t), curve=curve)) + "\n"
    )


if __name__ == "__main__":
    run(*json.loads(sys.argv[1]))
