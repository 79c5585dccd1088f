import pytest
import torch

from lightning_vocal.audio import WithPrompts

NAMES = [("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1), ("alone", 0)]


def recordings(names):
    """A sample's value tells which recording it is from, and where."""
    return [{"audio": 1000 * NAMES.index(name) + torch.arange(100.0), "name": name} for name in names]


def prompts(names, **options):
    dataset = WithPrompts(recordings(names), names, max_length=30, **options)
    return {item["name"]: item["prompt"].tolist() for item in dataset}


@pytest.mark.parametrize("seed", range(5))
def test_a_prompt_is_a_crop_of_another_segment_of_the_song(seed):
    found = prompts(NAMES, seed=seed)
    assert found.pop(("alone", 0)) == []
    for (song, segment), prompt in found.items():
        source_song, source_segment = NAMES[int(prompt[0]) // 1000]
        assert source_song == song and source_segment != segment
        assert prompt == [prompt[0] + offset for offset in range(30)]


def test_prompts_depend_on_the_seed_but_not_on_order_other_songs_or_the_process():
    found = prompts(NAMES)
    assert prompts(NAMES[::-1]) == found
    assert prompts(NAMES[:3]).items() <= found.items()
    assert prompts(NAMES, seed=1) != found
    assert [prompt[0] for prompt in found.values() if prompt] == [1014.0, 2068.0, 3.0, 4061.0, 3032.0]


def test_the_pool_may_hold_the_training_set_and_the_item_itself():
    held_out = [("a", 1), ("b", 1), ("alone", 0)]
    found = prompts(held_out, pool=recordings(NAMES), pool_segments=NAMES)
    assert found == {name: prompts(NAMES)[name] for name in held_out}


def test_latents_are_cropped_along_their_time_axis_and_short_ones_kept_whole():
    items = [{"z": torch.ones(9, 4)}, {"z": torch.ones(2, 4)}, {"z": torch.ones(5, 4)}]
    dataset = WithPrompts(items, [("a", 0), ("a", 1), ("b", 0)], key="z", dim=0, max_length=3)
    assert [item["prompt"].shape for item in dataset] == [(2, 4), (3, 4), (0, 4)]
    assert "prompt" not in items[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": NAMES[:2]}, "names 2 items, but there are 6"),
        ({"segments": ["ab"] * 6}, "pairs of"),
        ({"pool": []}, "together"),
        ({"max_length": 0}, "max_length"),
        ({"key": "wave"}, "'wave', not the keys"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        WithPrompts(recordings(NAMES), **{"segments": NAMES} | options)[0]
