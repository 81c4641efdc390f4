//! Reports each of another trainer's options that has no key in job.toml.

use std::collections::{BTreeMap, BTreeSet};

use super::Importer;
use super::options::{KohyaOptions, is_off, parse_value};

pub(super) const NO_EFFECT_REASON: &str = "no effect in this recipe";

/// Options that coord does not need, grouped by the reason. A trailing `*` matches any ending.
const UNNEEDED: [(&str, &str); 11] = [
    (
        "attention is fused wherever the card can do it",
        "xformers sdpa mem_eff_attn flash_attn flash3 sage_attn split_attn attn_mode diffusers_xformers train.xformers train.sdp",
    ),
    (
        "Prodigy's estimate comes from all weights up to a million, and above that from every eleventh",
        "optimizer_args.slice_p",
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
        "logging_dir log_prefix log_config log_with log_tracker_* console_log_* logging.* performance_log_every",
    ),
    ("coord writes its own metadata", "training_comment metadata_* no_metadata meta.*"),
];
/// Options that have no effect at the given value. `*` marks one that has none by itself at any value.
const NO_EFFECT: &[(&str, &str)] = &[
    ("sqlite_db_path", "*"),
    ("network_weight", "1"),
    ("num_frames", "1"),
    ("shrink_video_to_frames", "*"),
    ("mask_min_value", "*"),
    ("model.qtype", "*"),
    ("job", "*"),
    ("network.transformer_only", "true"),
    ("sample.fps", "*"),
    ("sample.num_frames", "1"),
    ("sample.sampler", "*"),
    ("save.save_format", "*"),
    ("train.content_or_style", "balanced"),
    ("train.loss_type", "mse"),
    ("train.noise_scheduler", "*"),
    ("caption_separator", ","),
    ("huber_scale", "1"),
    ("network_args.wd_on_output", "true"),
    ("network_args.verbose", "*"),
    ("optimizer_args.log_every", "*"),
    ("optimizer_args.clip_threshold", "1"),
    ("optimizer_args.decay_rate", "-0.8"),
    ("optimizer_args.weight_lr_power", "2"),
    ("lr_scheduler_args.T_mult", "1"),
    ("lr_scheduler_args.cycle_multiplier", "1"),
    ("lr_scheduler_args.last_epoch", "-1"),
    ("token_warmup_min", "*"),
    ("train_mode", "*"),
    ("dataset_config", "*"),
    ("network_multiplier", "1"),
    ("save_as_bool", "*"),
];
/// The GUI saves its fields for other families and for its own tools, whatever is trained.
const OTHER_FIELDS: &str = "flux* sd3_* t5xxl* clip_l clip_g ae apply_t5_attn_mask discrete_flow_shift guidance_scale model_prediction_type \
    timestep_sampling train_blocks split_mode weighting_scheme logit_* mode_scale save_clip save_t5xxl create_caption create_buckets \
    generate_* full_path caption_metadata_filename latent_metadata_filename train_dir";

fn is_listed(name: &str, list: &str) -> bool {
    list.split_whitespace()
        .any(|listed| listed.strip_suffix('*').map_or(listed == name, |start| name.starts_with(start)))
}

impl Importer<'_> {
    pub(super) fn report_rest(&mut self, rest: KohyaOptions) {
        for (name, value) in rest.into_rest() {
            let idle = NO_EFFECT.iter().find(|(own, _)| *own == name).map(|(_, idle)| *idle);
            let has_no_effect =
                idle.is_some_and(|idle| idle == "*" || parse_value(idle) == parse_value(&value));
            // Zero and false leave an option off, unless it is known to be on by default.
            if is_off(&value) && idle.is_none_or(|idle| idle != "true") {
                continue;
            } else if let Some((reason, _)) = UNNEEDED.iter().find(|(_, list)| is_listed(&name, list)) {
                self.unused.push((reason, name));
            } else if has_no_effect || is_listed(&name, OTHER_FIELDS) {
                self.ignored(&name);
            } else if is_listed(&name, "huggingface_* wandb_* save.hf_* save.push_to_hub") {
                // The values may be secrets, and job files get shared.
                self.report_dropped(&name, "coord sends nothing to such services");
            } else if name == "resume" {
                self.report_dropped(&name, "kohya's saved state cannot be read; name the file that it saved as `start` under [model]");
            } else if name.starts_with("save_last_n") || name == "save.max_step_saves_to_keep" {
                self.report_dropped(&format!("{name} = {value}"), "every saved model is kept");
            } else {
                self.report_dropped(
                    &format!("{name} = {value}"),
                    "coord has no such setting, or it is mistyped",
                );
            }
        }
    }

    /// Adds one line for each reason why options are not needed.
    pub(super) fn report_unused(&mut self) {
        let mut by_reason = BTreeMap::<_, BTreeSet<_>>::new();
        for (reason, name) in self.unused.drain(..) {
            by_reason.entry(reason).or_default().insert(name);
        }
        let line =
            |(reason, names): (_, BTreeSet<_>)| format!("{}: {reason}", Vec::from_iter(names).join(", "));
        self.report.unneeded.extend(by_reason.into_iter().map(line));
    }
}
