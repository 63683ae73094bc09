"""The accuracy check refuses a real network that 8 bits ruin."""

import pytest

from jqops import nn
from tests.support import data_folder, slow

from . import mobilenets

pytestmark = [slow, pytest.mark.usefixtures("quick_compiles")]


def test_mobilenet_v3_small_is_refused_with_the_figure_and_a_layer():
    images = mobilenets.images(sorted(data_folder("imagenet-500").glob("*.jpg"))[::250])
    with pytest.raises(ValueError, match=r"is [01]\.\d\d,.*in layer '(stem|blocks/\d+)/.*check_accuracy=False"):
        nn.quantize_model(mobilenets.MobileNet(mobilenets.V3_SMALL), [images])
