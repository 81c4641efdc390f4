//! Parses command lines that are pasted from bash, cmd.exe, PowerShell, a notebook or a forum.

use super::ImportError;

/// Splits a command line into words. A backslash is kept, as in a Windows path, unless it continues a line or
/// escapes a space.
pub fn split_words<'a>(text: &'a str) -> Result<Vec<String>, ImportError> {
    let is_comment = |line: &&str| line.starts_with('#') || line.starts_with("::") || line.starts_with("```");
    let lines = Vec::from_iter(crate::text::lines(text).filter(|line| !is_comment(line)));
    let without_continuation = |(at, line): (usize, &&'a str)| {
        // A path may end in a backslash too, but then no option follows on the next line.
        let continues =
            |rest: &&str| rest.ends_with(' ') || lines.get(at + 1).is_some_and(|next| next.starts_with("--"));
        line.strip_suffix('\\').filter(continues).unwrap_or(line.trim_end_matches(['^', '`']))
    };
    let line = Vec::from_iter(lines.iter().enumerate().map(without_continuation)).join(" ");

    let (mut words, mut word, mut closing) = (Vec::new(), None::<String>, None);
    let mut rest = line.chars();
    while let Some(c) = rest.next() {
        let starts_value = word.as_ref().is_none_or(|word| word.ends_with('='));
        match (closing, c) {
            (Some(quote), _) if c == quote => closing = None,
            (None, '"' | '“') => {
                (closing, word) = (Some(if c == '"' { c } else { '”' }), word.or(Some(String::new())))
            }
            // Within a word, a single quote is an apostrophe.
            (None, '\'' | '‘') if starts_value => {
                (closing, word) = (Some(if c == '\'' { c } else { '’' }), word.or(Some(String::new())))
            }
            (None, '\\')
                if word.is_some()
                    && rest.as_str().starts_with(' ')
                    && !rest.as_str().trim_start().starts_with("--") =>
            {
                word.get_or_insert_default().extend(rest.next());
            }
            (None, _) if c.is_whitespace() => {
                words.extend(word.take().filter(|word| !["\\", "^", "`"].contains(&word.as_str())))
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    match closing {
        Some(quote) => Err(ImportError::UnclosedQuote(quote)),
        None => Ok(words),
    }
}

pub(super) struct Command {
    /// The Python scripts that it names.
    pub scripts: Vec<String>,
    /// A word that has a shell variable.
    pub variable: Option<String>,
    /// Each option with its values, including the options of `accelerate launch`.
    pub options: Vec<(String, Vec<String>)>,
}

/// kohya's options that are often written on a command line, with every option whose name begins one of theirs.
const OPTIONS: &str = "pretrained_model_name_or_path train_data_dir reg_data_dir output_dir output_name resolution resume \
    train_batch_size train_text_encoder max_train_epochs max_train_steps max_token_length max_grad_norm max_timestep max_bucket_reso \
    max_data_loader_n_workers min_timestep min_bucket_reso min_snr_gamma learning_rate learning_rate_te learning_rate_te1 \
    learning_rate_te2 unet_lr text_encoder text_encoder_lr lr_scheduler lr_scheduler_type lr_scheduler_args lr_scheduler_num_cycles \
    lr_scheduler_power lr_warmup lr_warmup_steps optimizer optimizer_type optimizer_args network_module network_dim network_alpha \
    network_args network_dropout network_weights network_train_unet_only network_train_text_encoder_only gradient_accumulation_steps \
    gradient_checkpointing mixed_precision save_precision save_model_as save_every_n_epochs save_every_n_steps sample_prompts \
    sample_every_n_epochs sample_every_n_steps caption_extension caption_dropout_rate shuffle_caption keep_tokens \
    keep_tokens_separator enable_bucket enable_wildcard bucket_reso_steps bucket_no_upscale noise_offset multires_noise_iterations \
    multires_noise_discount adaptive_noise_scale scale_weight_norms debiased_estimation_loss prior_loss_weight clip_l clip_g clip_skip \
    dataset_config dataset_repeats config_file cache_latents cache_latents_to_disk v_parameterization weighted_captions weights";

/// argparse takes the beginning of an option's name for the whole, if no other begins so.
fn unabbreviated(name: String) -> String {
    let mut matches = OPTIONS.split_whitespace().filter(|known| known.starts_with(&name));
    matches.next().filter(|_| matches.next().is_none()).map_or(name.clone(), Into::into)
}

/// `$name`, `${name}` or `$(command)`, or `%name%` in cmd.exe.
fn has_variable(word: &str) -> bool {
    let is_name = |text: &str| text.starts_with(|c: char| c.is_ascii_alphabetic() || "_{(".contains(c));
    word.split('$').skip(1).any(is_name)
        || word.matches('%').count() > 1 && word.split('%').nth(1).is_some_and(is_name)
}

pub(super) fn parse(words: Vec<String>) -> Command {
    let variable = words.iter().find(|word| has_variable(word)).cloned();
    let (mut scripts, mut options, mut is_open) = (Vec::new(), Vec::<(String, Vec<String>)>::new(), false);
    for word in words {
        // Forums turn two hyphens into a dash.
        if let Some(option) = ["--", "–", "—"].iter().find_map(|dashes| word.strip_prefix(dashes)) {
            let (name, value) =
                option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value.to_owned())));
            is_open = value.is_none();
            options.push((unabbreviated(name.replace('-', "_")), Vec::from_iter(value)));
        } else if let Some(path) = Some(word.trim_end_matches(';')).filter(|path| path.ends_with(".py")) {
            scripts.extend(path.rsplit(['/', '\\', '=']).next().map(Into::into));
            is_open = false;
        } else if ["&&", ";", "|", ">", "2>&1", "pause"].contains(&word.as_str()) {
            is_open = false;
        } else if let Some((_, values)) =
            options.last_mut().filter(|(name, _)| is_open || name.ends_with("_args") && word.contains('='))
        {
            values.push(word);
        }
    }
    Command { scripts, variable, options }
}
