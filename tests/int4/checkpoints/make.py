"""How the folders here were made, from the weights in `tests/int4/tiny.py`.

Their layers were packed by auto-gptq 0.7.1, gptqmodel 7.7.0 and autoawq 0.2.9. Those
are not test dependencies: they are no longer maintained, or need another PyTorch. To
run this, unpack their distributions and put the packages on PYTHONPATH:

    python -m tests.int4.checkpoints.make

`version_1.safetensors` is `int4.save` of the model loaded from gptqmodel_v1_act_order.
Never write it again: it stands for the files that readers already have.
"""

import importlib.util
import json
import sys

from safetensors.torch import save_file

from tests.int4 import tiny


def import_without_init(package):
    """These packages' `__init__` needs an old transformers. Their packers do not."""
    spec = importlib.util.find_spec(package)
    sys.modules[package] = importlib.util.module_from_spec(spec)


def autogptq(layer, levels):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    packed = QuantLinear(4, 32, layer.in_features, layer.out_features, bias=True)
    packed.pack(layer.half(), levels.scales, levels.zeros, levels.g_idx)
    return packed, {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}


def gptqmodel(layer, levels, group, act_order, version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": 4, "group_size": group, "sym": False, "desc_act": act_order}
    config = QuantizeConfig(**settings, format=version, offload_to_disk=False)
    packed = TorchLinear(
        **settings,
        in_features=layer.in_features,
        out_features=layer.out_features,
        bias=layer.bias is not None,
    )
    packed.pack_original(layer, levels.scales, levels.zeros, levels.g_idx)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    return packed, config.to_dict()


def autoawq(layer, levels):
    from awq.modules.linear.gemm import WQLinear_GEMM

    scales, zeros = levels.scales.T.contiguous(), levels.zeros.T.contiguous()
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales, zeros=zeros)
    settings = {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return packed, {"quant_method": "awq", **settings}


def write(name, pack, *arguments):
    model, levels = tiny.on_levels(**tiny.FOLDERS[name])
    for path in levels:
        packed, settings = pack(model.get_submodule(path), levels[path], *arguments)
        model.set_submodule(path, packed)
    tensors = {
        key: (tensor.half() if tensor.is_floating_point() else tensor).contiguous()
        for key, tensor in model.state_dict().items()
        if key != "lm_head.weight"
    }
    files = {"config.json": model.config.to_diff_dict()}
    if name == "autogptq":
        files["quantize_config.json"] = settings
    else:
        files["config.json"]["quantization_config"] = settings
    folder = tiny.CHECKPOINTS / name
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    write("gptqmodel_v1_act_order", gptqmodel, 64, True, "gptq")
    write("gptqmodel_v2", gptqmodel, -1, False, "gptq_v2")
    import_without_init("auto_gptq")
    write("autogptq", autogptq)
    import_without_init("awq")
    write("autoawq", autoawq)
