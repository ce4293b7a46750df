"""Load a base model, with its adapter if it has one."""

from typing import Any

import torch

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.adapters import add_saved_adapters, load_adapter_weights, saved_config, targeted_towers
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_unconverted
from gemma4_ft.model.placement import place
from gemma4_ft.model.served import Served


def load_tuned(served: Served, quantize: bool | None = None) -> Any:
    """On the GPU if there is one, and by default in 4 bits if it was trained so."""
    device, checkpoint = Device.best(), served.checkpoint
    dtype = device.dtype_for(served.precision, checkpoint)
    if served.adapter is None:
        model = load_unconverted(checkpoint, dtype)
    else:
        towers = targeted_towers(saved_config(served.adapter).target_modules)
        model = add_saved_adapters(load_unconverted(checkpoint, dtype, towers), served.adapter)
        load_adapter_weights(model, served.adapter)
    try:
        place(model, device.where, served.quantize if quantize is None else quantize, dtype=dtype)
    except torch.OutOfMemoryError as error:
        raise Gemma4Error("The model does not fit on the device. Pass --quantize, or export it.") from error
    return model.eval()
