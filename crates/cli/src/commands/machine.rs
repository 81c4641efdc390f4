//! `coord setup` and `coord doctor`.

use anyhow::anyhow;
use coord_agent::discovery::Machine;
use coord_agent::{
    Checked, DeviceOptions, DeviceRequest, ReadyDevice, ResourceLimits, SelfTestCache, Trainer,
    check_devices, survey,
};
use coord_coordinator::json;
use coord_libtorch::{Build, Hardware, LIBTORCH_VERSION, Runtimes, install};
use coord_proto::v1::Vendor;
use serde_json::{Value, json};

use crate::arguments::{Doctor, Setup};
use crate::failure::{Failure, Outcome};
use crate::progress;
use crate::terminal::{print, print_json, print_status, size, warning};

/// Prints each libtorch's folder, which is what a build needs as `LIBTORCH`.
pub async fn setup(arguments: Setup) -> Outcome {
    let named: Vec<_> =
        arguments.build.iter().filter_map(|name| Build::named(name, coord_platform::System::THIS)).collect();
    let builds = if named.is_empty() { suitable_builds()? } else { named };
    for build in builds {
        let (runtimes, index) = (Runtimes::from_environment(), arguments.index.clone());
        let install = move || install(&runtimes, build, index.as_deref(), &mut progress::downloads());
        let runtime = tokio::task::spawn_blocking(install).await??;
        print_status(format_args!("libtorch {LIBTORCH_VERSION} ({}) is installed", build.name));
        print(runtime.root.display());
    }
    if arguments.build.is_empty() {
        print_status("`coord doctor` now tests each device with it");
    }
    Ok(())
}

/// What `--setup` does for another command.
pub async fn setup_for_this_machine() -> Outcome {
    setup(Setup { build: Vec::new(), index: std::env::var("COORD_WHEEL_INDEX").ok() }).await
}

fn suitable_builds() -> Outcome<Vec<&'static Build>> {
    let machine = Machine::this();
    let cards = machine.discover().cards;
    // Under WSL2 only ROCm itself can see an AMD card, so it is installed in case there is one.
    let cards = if cards.is_empty() && machine.is_wsl() { machine.wsl_cards(1) } else { cards };
    let mut wanted = Vec::new();
    for card in &cards {
        match Build::for_hardware(card.hardware) {
            _ if card.integrated => print_status(format_args!(
                "{} is integrated; to use it, name its build with --build",
                card.id()
            )),
            Ok(_) => wanted.push(card.hardware),
            Err(reason) => {
                let reason = card.obstacle.clone().unwrap_or(reason.to_string());
                print_status(warning(&format!("{} ({}) is left out: {reason}", card.id(), card.model)));
            }
        }
    }
    if wanted.is_empty() {
        print_status("no usable GPU was found, so only the CPU is set up");
        wanted.push(Hardware::Cpu);
    }
    let mut builds = Vec::new();
    for hardware in wanted {
        let build = Build::for_hardware(hardware)?;
        if Runtimes::users_own(hardware).map_err(Failure::bad_input)?.is_none() && !builds.contains(&build) {
            builds.push(build);
        }
    }
    Ok(builds)
}

pub async fn doctor(arguments: Doctor) -> Outcome {
    let trainer = Trainer::find();
    let mut found = survey(&trainer).await;
    let mut options = DeviceOptions::from(arguments.devices);
    let asks_for_all = options.requests.is_empty();
    if asks_for_all {
        let discrete = found.cards.iter().filter(|card| !card.integrated);
        let devices =
            discrete.map(|card| (card.vendor, card.index.to_string())).chain([(Vendor::Cpu, String::new())]);
        options.requests = devices
            .map(|(vendor, which)| DeviceRequest { vendor, which, limits: ResourceLimits::default() })
            .collect();
    }
    SelfTestCache::of_this_user().clear();
    let checked = check_devices(&trainer, &found, &options, None).await.map_err(Failure::bad_input)?;
    found.cards.retain(|card| card.integrated);
    let integrated =
        found.cards.iter().map(|card| format!("{0} is integrated; test it with `--device {0}`", card.id()));
    let notes: Vec<_> = integrated
        .chain(found.absent.into_iter().map(|(_, reason)| reason))
        .filter(|_| asks_for_all)
        .collect();

    if arguments.json {
        print_json(&json!({"devices": checked.iter().map(as_json).collect::<Value>(), "notes": notes}));
    } else {
        checked.iter().for_each(show);
        notes.iter().for_each(print);
    }
    match checked.iter().filter(|device| device.outcome.is_err()).count() {
        0 => Ok(()),
        failed => Err(anyhow!("{failed} of {} devices cannot be used", checked.len()).into()),
    }
}

fn as_json(Checked { id, model, outcome }: &Checked) -> Value {
    match outcome {
        Ok(ready) => {
            let mut value = json::device(&ready.description);
            (value["failure"], value["variables"]) = (Value::Null, ready.tweaks().collect());
            value
        }
        Err(failure) => json!({"device": id, "model": model, "failure": failure.to_string()}),
    }
}

fn show(Checked { id, model, outcome }: &Checked) {
    print(format_args!("{id}: {model}"));
    match outcome {
        Ok(ready) => describe(ready).iter().for_each(|line| print(format_args!("  {line}"))),
        Err(failure) => print(format_args!("  cannot be used: {failure}")),
    }
    print("");
}

fn describe(ready: &ReadyDevice) -> Vec<String> {
    let device = &ready.description;
    let capability = device.capability.clone().unwrap_or_default();
    let mut lines = vec![
        format!("memory      {} usable of {}", size(device.usable_bytes), size(device.total_bytes)),
        format!(
            "libtorch    {LIBTORCH_VERSION} ({}), which itself takes {}",
            capability.runtime,
            size(capability.runtime_bytes)
        ),
    ];
    if device.usable_host_bytes > 0 {
        let overlap =
            if capability.copies_overlap { "while it computes" } else { "but not while it computes" };
        let (usable, rate) =
            (size(device.usable_host_bytes), size(capability.upload_bytes_per_second as u64));
        lines.push(format!("host memory {usable} usable; the card copies {rate}/s from there, {overlap}"));
        lines.push(match capability.graphs {
            true => "graphs      passed; a job uses them where they are faster".into(),
            false => format!("graphs      off: {}", capability.graphs_failure),
        });
        if capability.kernels.is_empty() {
            lines.push(format!("kernels     coord's own are off: {}", capability.kernels_failure));
        }
    }
    for check in &capability.precisions {
        let attention = if check.fused_attention {
            "fused attention"
        } else {
            "no fused attention, so it is chunked when memory is short"
        };
        let verdict = match check.failure.as_str() {
            "" => format!("passed, {:.0} GFLOP/s, {attention}", check.flops / 1e9),
            failure => format!("failed: {failure}; jobs use another precision here"),
        };
        lines.push(format!("{:<12}{verdict}", check.precision().name()));
        for kernel in capability.kernels.iter().filter(|kernel| kernel.precision == check.precision) {
            lines.push(match kernel.failure.as_str() {
                "" => format!("{:12}{}: on, {:.2} times as fast", "", kernel.name, kernel.speedup),
                failure => format!("{:12}{}: off, since {failure}", "", kernel.name),
            });
        }
    }
    lines.extend(
        (!capability.collective.is_empty()).then(|| format!("collective  {}", capability.collective)),
    );
    lines.extend(ready.tweaks().map(|tweak| format!("needs       {tweak}, which coord sets for it")));
    lines
}
