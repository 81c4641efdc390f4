//! Fits a job's settings to its model: the family's defaults, and the settings that the model cannot honour.

use coord_model::ModelSpec;

use crate::settings::{
    Count, Loss, Method, NonNegative, OutputFormat, Sampler, Settings, Shift, Targets, TimestepSampling,
    Train,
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
            for augmentation in self.augmentations.iter_mut().filter(|augmentation| augmentation.edits_tags())
            {
                augmentation.variants.get_or_insert(DEFAULT_CAPTION_VARIANTS);
            }
        }
        (samples.steps, samples.guidance) = (Some(samples.steps()), Some(samples.guidance()));
        let classes = &mut self.class_generation;
        classes.steps = prior.and_then(|prior| prior.steps).unwrap_or(classes.steps);
        classes.guidance = prior.and_then(|prior| prior.guidance).unwrap_or(classes.guidance);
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
        } else if is_flow && settings.train.text_rate().is_some() {
            Some(format!("coord does not train {name}'s text encoder; remove `text_encoder_learning_rate`"))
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
                ("`conv_rank`", lora.conv_rank.is_some()),
                ("`clip_skip`", train.clip_skip != plain_train.clip_skip),
                ("`max_tokens`", train.max_tokens != plain_train.max_tokens),
                ("`min_snr_gamma`", loss.min_snr_gamma != plain_loss.min_snr_gamma),
                ("`noise_offset`", loss.noise_offset != plain_loss.noise_offset),
                ("`guidance` under [loss]", loss.guidance.is_some() && !flow.has_guidance_input),
            ]
        }
        None => vec![
            ("targets = \"all\"", lora.targets == Targets::All),
            ("`timestep_sampling`", loss.timestep_sampling.is_some()),
            ("`logit_mean`", loss.logit_mean.is_some()),
            ("`logit_std`", loss.logit_std.is_some()),
            ("`shift`", loss.shift.is_some()),
            ("`guidance` under [loss]", loss.guidance.is_some()),
        ],
    };
    keys.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
}
