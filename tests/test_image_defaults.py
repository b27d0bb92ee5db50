import dataclasses
import json
import zipfile

import envs
import numpy as np
import pytest
import yaml
from gymnasium import spaces

from sb3_dqv import DQV, presets
from sb3_dqv.networks.architectures import TinyCNN
from sb3_dqv.study import arms
from sb3_dqv.study.folder import SETTINGS, write_json
from sb3_dqv.study.running import worker
from sb3_dqv.study.spec import read_study

IMAGES = spaces.Box(0, 255, (4, 36, 36), np.uint8)


def choices(model):
    return model.policy.he_init, model.policy.center_images


def study(tmp_path, text):
    (tmp_path / "study.yml").write_text(f"algos: [dqv]\nenvs: [Pong]\n{text}")
    return read_study(tmp_path / "study.yml").runs[0]


def test_they_are_those_of_the_atari_entry(algorithm):
    entry = yaml.safe_load(presets.file_of(algorithm.__name__.lower()).read_bytes())["atari"]
    model, kwargs = algorithm("CnnPolicy", envs.Spaced(IMAGES)), arms.policy_kwargs_of(entry)
    assert choices(model) == (kwargs["he_init"], kwargs["center_images"]) == (True, True)


@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs", "expected"),
    [
        ("CnnPolicy", IMAGES, {"architecture": "hard"}, (True, True)),
        ("CnnPolicy", IMAGES, {"center_images": False}, (True, False)),
        ("CnnPolicy", IMAGES, {"features_extractor_class": TinyCNN}, (False, False)),
        ("CnnPolicy", spaces.Box(0, 1, IMAGES.shape), {"normalize_images": False}, (False, False)),
        ("MultiInputPolicy", spaces.Dict(image=IMAGES), {}, (False, False)),
        ("MlpPolicy", spaces.Box(0, 1, (3,)), {}, (False, False)),
    ],
)
def test_where_they_apply(policy, space, policy_kwargs, expected, tmp_path):
    model = DQV(policy, envs.Spaced(space), buffer_size=100, policy_kwargs=dict(policy_kwargs))
    model.save(tmp_path / "model")
    assert choices(model) == choices(DQV.load(tmp_path / "model", policy_kwargs=policy_kwargs)) == expected


def test_a_model_of_format_1_does_not_get_them(tmp_path):
    model = DQV("CnnPolicy", envs.Spaced(IMAGES), policy_kwargs={"he_init": False, "center_images": False})
    model.save(tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "new.zip") as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        data = {**json.loads(new.read("data")), "format_version": 1, "policy_kwargs": {}}
        del data["chosen_policy_kwargs"], data["clock"]
        for name in new.namelist():
            old.writestr(name, json.dumps(data) if name == "data" else new.read(name))
    assert choices(DQV.load(tmp_path / "old")) == (False, False)


def test_a_study_without_a_preset_compares_the_bare_equations(tmp_path):
    short = "hyperparams: {env_kwargs: {max_num_frames_per_episode: 100}}\nevaluation: {every: 99, final_episodes: 1}"
    run = study(tmp_path, f"preset: none\nn_timesteps: 4\n{short}")
    worker.execute(run, tmp_path, [], 1, "cpu", ())
    assert choices(DQV.load(run.folder(tmp_path) / f"{run.env_name}.zip")) == (False, False)


def test_a_study_folder_whose_paper_preset_did_not_name_them_goes_on(tmp_path):
    run = study(tmp_path, "preset: paper")
    stored = dataclasses.asdict(run)
    optimizer = "optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(alpha=0.95, eps=9.765625e-6, centered=True)"
    stored["hyperparams"]["policy_kwargs"] = f"dict({optimizer})"
    run.folder(tmp_path).mkdir(parents=True)
    write_json(run.folder(tmp_path) / SETTINGS, stored)
    assert run.differences(tmp_path) == []
    assert study(tmp_path, "preset: paper\nevaluation: {episodes: 2}").differences(tmp_path) == [
        "episodes was 1, and is now 2"
    ]
    assert study(tmp_path, "preset: paper\nhyperparams: {policy_kwargs: {he_init: true}}").differences(tmp_path)
