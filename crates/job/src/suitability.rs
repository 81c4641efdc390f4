//! Fits a job's settings to its model: the family's defaults, and the settings that the model cannot honour.

use coord_model::ModelSpec;
use coord_model::files::START;
use coord_model::layer::Role;
use coord_model::parameters::{Init, ParameterKind};

use crate::settings::{
    Count, Loss, Method, NonNegative, OutputFormat, Sampler, Settings, Shift, TimestepSampling, Train,
};
use crate::{ClassGeneration, Manifest, PriorSource};

/// How many edited versions of a caption a flow-matching model trains on, unless `caption_variants` says otherwise.
const DEFAULT_CAPTION_VARIANTS: Count<1, 1000> = Count::of::<8>();

impl Manifest {
    /// Writes the family's defaults into the manifest, so that it means the same to a later release.
    pub(crate) fn fill_defaults(&mut self, spec: &dyn ModelSpec, prior: Option<&PriorSource>) {
        let Settings { loss, samples, .. } = &mut self.settings;
        if let Some(flow) = spec.flow_matching() {
            let (steps, guidance) = (Count::new(flow.sample_steps), NonNegative(flow.guidance));
            samples.steps = samples.steps.or(steps);
            samples.guidance.get_or_insert(guidance);
            loss.timestep_sampling.get_or_insert_default();
            loss.shift.get_or_insert(Shift(flow.shift));
            let steps = steps.unwrap_or(self.class_generation.steps);
            self.class_generation = ClassGeneration { steps, guidance, sampler: Some(Sampler::Euler) };
            for augmentation in self.augmentations.iter_mut().filter(|own| own.edits_tags() || own.wildcards)
            {
                augmentation.variants.get_or_insert(DEFAULT_CAPTION_VARIANTS);
            }
        }
        (samples.steps, samples.guidance) = (Some(samples.steps()), Some(samples.guidance()));
        let classes = &mut self.class_generation;
        classes.steps = prior.and_then(|prior| prior.steps).unwrap_or(classes.steps);
        classes.guidance = prior.and_then(|prior| prior.guidance).unwrap_or(classes.guidance);
    }

    /// The reason, if any, why the job would end with the weights that it starts from. Stored jobs are not asked this.
    pub(crate) fn why_nothing_learns(&self, spec: &dyn ModelSpec) -> Option<String> {
        let (settings, steps) = (&self.settings, self.steps());
        let mut parameters = self.trainable().parameters(spec);
        let has_layers = !parameters.is_empty();
        // While one factor is zero, the others get no gradient.
        parameters.retain(|parameter| match parameter.kind {
            ParameterKind::Factor(factor) => {
                factor.init == Init::Zero || self.model.files.contains_key(START)
            }
            _ => true,
        });
        parameters.dedup_by_key(|parameter| parameter.rate);
        let learns = |step| parameters.iter().any(|own| settings.rate_of(own.rate, step, steps) > 0.0);
        let remedy = if self.only_samples || has_layers && (1..=steps).any(learns) {
            return None;
        } else if !has_layers {
            "no layer is left to adapt; change `targets`, `include` or `exclude`, or set `text_encoder_learning_rate`"
        } else if settings.rate().is_zero() {
            "`learning_rate` is 0; raise it, or remove it for the default"
        } else {
            "the learning rate is 0 in every step; change `warmup`, `plus_ratio` or `stop_text_encoder`"
        };
        Some(format!("the job would learn nothing, since {remedy}"))
    }

    /// The reason, if any, why the settings do not suit this model.
    pub fn mismatch(&self, spec: &dyn ModelSpec) -> Option<String> {
        let (settings, name, multiple) = (&self.settings, spec.name(), spec.size_multiple());
        let (layers, timesteps, is_flow) =
            (spec.max_clip_skip(), spec.timesteps(), spec.flow_matching().is_some());
        let mut sizes =
            self.all_images().map(|image| image.size).chain(self.generations().map(|one| one.size));
        let has_file = |prefix: &str| self.model.files.keys().any(|name| name.starts_with(prefix));
        if is_flow && matches!(settings.method, Method::Embedding | Method::Hypernetwork) {
            Some(format!(
                "coord cannot train {} for {name}; set `method` to \"lora\" or \"full\"",
                settings.method.noun()
            ))
        } else if let [first, others @ ..] = &unused_keys(settings, spec)[..] {
            let also = String::from_iter(others.iter().map(|key| format!(", and {key}")));
            Some(format!("{first} means nothing for {name}; remove it{also}"))
        } else if settings.loss.timestep_sampling == Some(TimestepSampling::Uniform)
            && (settings.loss.logit_mean.is_some() || settings.loss.logit_std.is_some())
        {
            Some("`logit_mean` and `logit_std` mean nothing for uniform timesteps; remove them".into())
        } else if is_flow && settings.train.trains_text() {
            Some(format!("coord does not train {name}'s text encoder; remove `text_encoder_learning_rate`"))
        } else if let Some(pattern) =
            settings.trainable().lora().and_then(|lora| lora.unmatched_pattern(spec))
        {
            let layers = spec.layers(spec.denoiser());
            let example =
                layers.iter().find(|layer| layer.role == Role::Attention).map_or("", |layer| &layer.path);
            Some(format!(
                "the pattern {:?} matches no layer of this {name} model; write whole parts of a name such as {}.{example}",
                pattern.as_str(),
                spec.denoiser().folder()
            ))
        } else if is_flow && self.prompts(spec).is_none() {
            Some(format!(
                "{name}'s captions are all encoded in advance, and the job has too many; set `caption_variants` lower, \
                 or use fewer `templates`"
            ))
        } else if let Some(size) =
            sizes.find(|size| size.width % multiple != 0 || size.height % multiple != 0)
        {
            Some(format!(
                "{name} needs sides that are multiples of {multiple}, and the job has images of {size}; change \
                 `resolution`, or `step` under [buckets]"
            ))
        } else if settings.train.clip_skip.get() > layers {
            Some(format!("the text encoder has {layers} layers; lower `clip_skip`"))
        } else if settings.loss.timesteps.is_some_and(|[_, end]| end.get() > timesteps) {
            Some(format!("the model has {timesteps} timesteps; lower the end of `timesteps`"))
        } else if settings.output.format == OutputFormat::Diffusers
            && (!has_file("tokenizer/") || is_flow && has_file(coord_model::files::SINGLE_FILE))
        {
            Some("a diffusers folder needs the tokenizer's files, which a single file lacks; remove `format`, or start from a folder".into())
        } else {
            None
        }
    }
}

/// The keys that are set although the model has no use for them.
fn unused_keys(Settings { lora, train, loss, .. }: &Settings, spec: &dyn ModelSpec) -> Vec<&'static str> {
    let (plain_train, plain_loss) = (Train::default(), Loss::default());
    let keys = match spec.flow_matching() {
        Some(flow) => {
            vec![
                (
                    "`conv_rank`",
                    lora.conv_rank.is_some() || lora.layers.iter().any(|own| own.conv_rank.is_some()),
                ),
                ("`tucker`", lora.tucker),
                ("`norms`", lora.norms),
                ("`clip_skip`", train.clip_skip != plain_train.clip_skip),
                ("`weighted_captions`", train.weighted_captions),
                ("`max_tokens`", train.max_tokens != plain_train.max_tokens),
                ("`min_snr_gamma`", loss.min_snr_gamma != plain_loss.min_snr_gamma),
                ("`noise_offset`", loss.noise_offset != plain_loss.noise_offset),
                ("`multires_noise_iterations`", loss.multires_noise_iterations.is_some()),
                ("`debiased_estimation`", loss.debiased_estimation),
                ("`guidance` under [loss]", loss.guidance.is_some() && !flow.has_guidance_input),
            ]
        }
        None => vec![
            (
                "`text_encoder_2_learning_rate`",
                train.text_encoder_2_learning_rate.is_some() && spec.text_encoders().len() < 2,
            ),
            ("`timestep_sampling`", loss.timestep_sampling.is_some()),
            ("`logit_mean`", loss.logit_mean.is_some()),
            ("`logit_std`", loss.logit_std.is_some()),
            ("`shift`", loss.shift.is_some()),
            ("`guidance` under [loss]", loss.guidance.is_some()),
        ],
    };
    keys.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
}
