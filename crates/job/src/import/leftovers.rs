//! Reports each of another trainer's options that has no key in job.toml.

use super::ImportReport;
use super::options::{is_off, parse_value};

/// Options that coord does not need, grouped by the reason. A trailing `*` matches any ending.
const UNNEEDED: [(&str, &str); 9] = [
    (
        "attention is fused wherever the card can do it",
        "xformers sdpa mem_eff_attn flash_attn flash3 sage_attn split_attn attn_mode diffusers_xformers train.xformers train.sdp",
    ),
    ("the VAE always runs in fp32", "no_half_vae sdxl_no_half_vae vae_dtype"),
    (
        "each device takes the precision that it is fastest in",
        "mixed_precision full_fp16 full_bf16 train.dtype model.dtype",
    ),
    (
        "memory is planned for each device",
        "gradient_checkpointing cpu_offload_checkpointing lowram lowvram highvram fused* blockwise_fused_optimizers optimizer_args.fused \
         optimizer_args.foreach vae_batch_size text_encoder_batch_size disable_mmap_load_safetensors mem_eff_save \
         gradient_checkpointing_cpu_offload vae_chunk_size vae_disable_cache fp8_vl fp8_llm fp8_t5 fp8_text_encoder \
         blocks_to_swap double_blocks_to_swap single_blocks_to_swap use_pinned_memory_for_block_swap model.layer_offloading* \
         train.gradient_checkpointing train.unload_text_encoder model.low_vram model.quantize_te model.qtype_te",
    ),
    (
        "latents and text are always cached",
        "cache_* sdxl_cache_* skip_cache_check use_latent_files train.cache_text_embeddings",
    ),
    (
        "coord starts its own trainers",
        "max_data_loader_n_workers persistent_data_loader_workers num_cpu_threads_per_process num_machines multi_gpu gpu_ids \
         main_process_port extra_accelerate_launch_args dynamo_* torch_compile ddp_* deepspeed device compile*",
    ),
    (
        "every job keeps checkpoints and resumes by itself",
        "save_state save_state_on_train_end save_last_n_steps_state save_last_n_epochs_state",
    ),
    ("the family is recognised from the weights", "v2 model_list model_version model_type"),
    (
        "the loss is in report.json",
        "logging_dir log_prefix log_config console_log_* logging.* performance_log_every",
    ),
];
/// Options that have no effect at the given value. `*` marks one that has none by itself at any value.
const NO_EFFECT: &[(&str, &str)] = &[
    ("sqlite_db_path", "*"),
    ("network_weight", "1"),
    ("num_frames", "1"),
    ("shrink_video_to_frames", "*"),
    ("mask_min_value", "*"),
    ("model.qtype", "*"),
    ("network.lokr_factor", "*"),
    ("network.lokr_full_rank", "*"),
    ("sample.fps", "*"),
    ("sample.num_frames", "1"),
    ("sample.sampler", "*"),
    ("save.save_format", "*"),
    ("train.content_or_style", "balanced"),
    ("train.ema_config.ema_decay", "*"),
    ("train.loss_type", "mse"),
    ("train.noise_scheduler", "*"),
    ("train.train_unet", "true"),
    ("caption_separator", ","),
    ("huber_scale", "1"),
    ("factor", "-1"),
    ("unit", "1"),
    ("LyCORIS_preset", "full"),
    ("network_args.preset", "full"),
    ("network_multiplier", "1"),
    ("train_on_input", "*"),
    ("multires_noise_discount", "*"),
    ("save_as_bool", "*"),
    ("stop_text_encoder_training_pct", "100"),
    ("batch_size", "*"),
];
/// The GUI saves its fields for other families and for its own tools, whatever is trained.
const OTHER_FIELDS: &str = "flux* sd3_* t5xxl* clip_l clip_g ae apply_t5_attn_mask discrete_flow_shift guidance_scale model_prediction_type \
    timestep_sampling train_blocks split_mode weighting_scheme logit_* mode_scale save_clip save_t5xxl create_caption create_buckets \
    generate_* full_path caption_metadata_filename latent_metadata_filename train_dir";

fn is_listed(name: &str, list: &str) -> bool {
    list.split_whitespace()
        .any(|listed| listed.strip_suffix('*').map_or(listed == name, |start| name.starts_with(start)))
}

pub(super) fn add_to_report(options: impl Iterator<Item = (String, String)>, report: &mut ImportReport) {
    let has_no_effect = |name: &str, value: &str| {
        NO_EFFECT
            .iter()
            .any(|&(own, idle)| own == name && (idle == "*" || parse_value(idle) == parse_value(value)))
    };
    let mut unneeded = UNNEEDED.map(|_| Vec::new());
    for (name, value) in options.filter(|(name, value)| {
        !is_off(value) && !has_no_effect(name, value) && !is_listed(name, OTHER_FIELDS)
    }) {
        let line = if let Some(group) = UNNEEDED.iter().position(|(_, list)| is_listed(&name, list)) {
            unneeded[group].push(name);
            continue;
        } else if is_listed(&name, "huggingface_* wandb_* save.hf_* save.push_to_hub") {
            // The values may be secrets, and job files get shared.
            format!("{name}: coord sends nothing to such services")
        } else if name == "resume" {
            "resume: kohya's saved state cannot be read; name the file that it saved as `start` under [model]"
                .into()
        } else if name.starts_with("save_last_n") || name == "save.max_step_saves_to_keep" {
            format!("{name} = {value}: every saved model is kept")
        } else {
            format!("{name} = {value}: coord has no such setting")
        };
        if !report.dropped.contains(&line) {
            report.dropped.push(line);
        }
    }
    let groups = unneeded.iter().zip(UNNEEDED).filter(|(names, _)| !names.is_empty());
    report.unneeded.extend(groups.map(|(names, (reason, _))| format!("{}: {reason}", names.join(", "))));
}
