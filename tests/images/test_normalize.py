import pytest
import torch

from lit_prefetch.images import Normalize


def test_normalize_does_not_guess():
    image, mask = torch.rand(2, 3, 4, 4), torch.ones(2, 3, 4, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="key="):
        Normalize()([image, mask])
    assert Normalize(key=0)([image, mask])[1] is mask
    with pytest.warns(UserWarning, match="normalised already"):
        Normalize()(Normalize()(image))
    for channels in (1, 3):
        torch.testing.assert_close(Normalize(0.5, 0.25)(image[:, :channels]), image[:, :channels] * 4 - 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_normalize_gives_the_same_in_either_layout(channels_last):
    images, normalize = torch.randint(256, (2, 3, 5, 7), dtype=torch.uint8), Normalize(channels_last=channels_last)
    by_table, computed = normalize(images.to(memory_format=torch.channels_last)), normalize(images)
    assert torch.equal(by_table, computed) and by_table.stride() == computed.stride()
