"""Tiny random diffusion pipelines, LoRAs for them in each format, and diffusers' own images."""

import base64
import copy
import io

import diffusers
import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests import tiny

SIZE = 32
PROMPT_TOKENS = 77
UNET_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.2", "conv1"]
TEXT_TARGETS = ["q_proj", "v_proj", "out_proj", "fc1"]


def tokenizer():
    """CLIP's tokenizer with no merges: one token a letter."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=PROMPT_TOKENS)


def text_config(width, layers=2):
    return transformers.CLIPTextConfig(
        vocab_size=514,
        hidden_size=width,
        intermediate_size=2 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        bos_token_id=512,
        eos_token_id=513,
        pad_token_id=513,
    )


def vae(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        sample_size=SIZE,
        **options,
    )


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        norm_num_groups=4,
        **options,
    )


def _scheduler(name, **options):
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    return getattr(diffusers, name)(**betas | options)


def _safety_checker(flags_everything):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = shape | {"image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(
        transformers.CLIPConfig(text_config=shape, vision_config=vision, projection_dim=8)
    )
    # An image is flagged when its cosine with a concept exceeds this threshold.
    checker.concept_embeds_weights.data.fill_(-2 if flags_everything else 2)
    return checker, transformers.CLIPImageProcessorPil(size=16, crop_size=16)


def stable_diffusion(folder, seed=0, text_width=32, unsafe=None, scheduler=None, **save_options):
    """Save a Stable Diffusion pipeline. `unsafe` adds a safety checker that flags every image, or none."""
    torch.manual_seed(seed)
    parts = {
        "unet": _unet(cross_attention_dim=text_width),
        "vae": vae(),
        "text_encoder": transformers.CLIPTextModel(text_config(text_width)),
    }
    checker, extractor = (None, None) if unsafe is None else _safety_checker(unsafe)
    diffusers.StableDiffusionPipeline(
        **parts,
        tokenizer=tokenizer(),
        scheduler=scheduler or _scheduler("PNDMScheduler", skip_prk_steps=True),
        safety_checker=checker,
        feature_extractor=extractor,
        requires_safety_checker=checker is not None,
    ).save_pretrained(folder, **save_options)
    return folder


def stable_diffusion_xl(folder, seed=0):
    torch.manual_seed(seed)
    diffusers.StableDiffusionXLPipeline(
        unet=_unet(
            cross_attention_dim=64,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + 32,
        ),
        vae=vae(),
        text_encoder=transformers.CLIPTextModel(text_config(32)),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text_config(32)),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        scheduler=_scheduler("EulerDiscreteScheduler", timestep_spacing="leading"),
    ).save_pretrained(folder)
    return folder


def reference_pipeline(base, dpm_solver=True, **options):
    pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(base, **options)
    if dpm_solver:
        pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def lora(base, folder, layout="diffusers", seed=0, parts=("unet",), **options):
    """Train nothing, but save a LoRA as `layout` ("diffusers", "kohya" or "peft") has it.

    Returns the pipeline that holds the adapter as it was before saving: the reference for its images.
    """
    pipeline, tensors, configs = reference_pipeline(base, dpm_solver="transformer" not in parts), {}, {}
    torch.manual_seed(seed)
    for part in parts:
        targets = TEXT_TARGETS if part.startswith("text") else UNET_TARGETS
        config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": targets} | options)
        # This changes the pipeline's own module in place.
        model = get_peft_model(getattr(pipeline, part), copy.deepcopy(config)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        if layout == "peft":
            model.save_pretrained(folder if len(parts) == 1 else folder / part)
        saved = get_peft_model_state_dict(model).items()
        tensors[part] = {name.removeprefix("base_model.model."): tensor for name, tensor in saved}
        configs[part] = config
    if layout == "diffusers":
        layers = {f"{part}_lora_layers": tensors[part] for part in parts}
        metadata = {f"{part}_lora_adapter_metadata": configs[part].to_dict() for part in parts}
        pipeline.save_lora_weights(folder, **layers, **metadata)
    if layout == "kohya":
        folder.mkdir(parents=True, exist_ok=True)
        save_file(_kohya_tensors(pipeline, tensors), folder / "my style.safetensors")
    return pipeline


def _kohya_tensors(pipeline, tensors):
    first = "lora_te1" if hasattr(pipeline, "text_encoder_2") else "lora_te"
    prefixes = {"unet": "lora_unet", "transformer": "lora_unet", "text_encoder": f"{first}_text_model"}
    saved = {}
    for part, named in tensors.items():
        for name, tensor in named.items():
            module, _, kind = name.removesuffix(".weight").rpartition(".")
            key = f"{prefixes.get(part, 'lora_te2')}_{module.replace('.', '_')}"
            saved[f"{key}.{'lora_down' if kind == 'lora_A' else 'lora_up'}.weight"] = tensor
            alpha = getattr(pipeline, part).get_submodule(module).lora_alpha["default"]
            saved[f"{key}.alpha"] = torch.tensor(float(alpha))
    return saved


def reference_image(pipeline, prompt, seed, steps=25, **options):
    """The pixels that diffusers renders. `options` are the pipeline's own."""
    generator = torch.Generator().manual_seed(seed)
    image = pipeline(prompt, num_inference_steps=steps, generator=generator, **options).images[0]
    return np.asarray(image).astype(int)


def pixels(encoded):
    """The pixels of a prediction's base64 image."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))).astype(int)


def flux(folder, seed=0):
    """Save a Flux pipeline: a transformer, flow matching, and T5 beside CLIP."""
    torch.manual_seed(seed)
    t5 = transformers.T5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 4, 8),
        ),
        vae=vae(shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(text_config(32)),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=tokenizer(),
        tokenizer_2=tiny.tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    ).save_pretrained(folder)
    return folder
