use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use coord_blobs::BlobFolder;
use coord_proto::v1::{Precision, Vendor};
use coord_proto::worker::SelfTest;
use coord_trainer::fused::Fusion;
use coord_trainer::torch::{AttentionKernels, Backend, catch_panic, hip, process, silence_panics};
use coord_trainer::{self_test, session};
use prost::Message;

/// Trains on one device. The coord agent starts this program; its interface is internal.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// cpu, nvidia or amd: the first device of that vendor that this process can see.
    #[arg(long, value_parser = vendor)]
    vendor: Vendor,
    #[arg(long)]
    threads: Option<u16>,
    /// Which of libtorch's attention kernels may be used.
    #[arg(long, env = "COORD_ATTENTION", value_enum, default_value_t)]
    attention: AttentionKernels,
    /// A library to load before the back end.
    #[arg(long)]
    preload: Vec<PathBuf>,
    #[command(subcommand)]
    mode: Mode,
}

#[derive(Subcommand)]
enum Mode {
    /// Write the names of the AMD cards that the preloaded runtime finds to standard output.
    ListCards,
    /// Test the device, and write its capabilities to standard output.
    SelfTest {
        #[arg(long, value_parser = precision, default_values = ["fp32", "bf16", "fp16"])]
        precision: Vec<Precision>,
    },
    /// Fail unless the device can replay graphs in these precisions.
    TestGraphs {
        #[arg(long, value_parser = precision)]
        precision: Vec<Precision>,
    },
    /// Compare the fused kernels with libtorch's, and write the results to standard output.
    TestKernels {
        #[arg(long, value_parser = precision)]
        precision: Vec<Precision>,
    },
    /// Work on the job that arrives on standard input.
    Serve {
        #[arg(long)]
        blobs: PathBuf,
        #[arg(long, default_value_t = 1.0)]
        duty: f64,
        /// The memory limit of a CPU worker, in bytes.
        #[arg(long, default_value_t = 0)]
        memory: u64,
        /// A fused kernel that has passed its test, as PRECISION:NAME.
        #[arg(long = "kernel", value_parser = kernel)]
        kernels: Vec<(Precision, Fusion)>,
    },
}

fn vendor(name: &str) -> Result<Vendor, &'static str> {
    Vendor::named(name).ok_or("use cpu, nvidia or amd")
}

fn precision(name: &str) -> Result<Precision, &'static str> {
    Precision::named(name).ok_or("use fp32, bf16 or fp16")
}

fn kernel(text: &str) -> Result<(Precision, Fusion), &'static str> {
    let (kind, name) = text.split_once(':').ok_or("use PRECISION:NAME")?;
    let fusion =
        Fusion::ALL.into_iter().find(|fusion| fusion.name() == name).ok_or("no kernel has that name")?;
    Ok((precision(kind)?, fusion))
}

fn main() {
    let arguments = Arguments::parse();
    silence_panics();
    // Only errors are logged here. Everything else goes to the agent as reports.
    let traces = coord_telemetry::start("coord-trainer", "error");
    let outcome = catch_panic(|| run(arguments));
    drop(traces);
    if let Err(error) = outcome {
        eprintln!("{error:#}");
        process::exit_now(1)
    }
    process::exit_now(0)
}

fn run(arguments: Arguments) -> Result<()> {
    let mut output = process::claim_stdout()?;
    let preloaded = hip::preload(&arguments.preload)?;
    let open = || {
        let backend = Backend::open(arguments.vendor)?;
        arguments.attention.allow()?;
        if let Some(threads) = arguments.threads {
            tch::set_num_threads(threads.into());
            rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
        }
        anyhow::Ok(backend)
    };
    match arguments.mode {
        Mode::ListCards => Ok(output.write_all(
            &SelfTest { card_names: hip::card_names(preloaded)?, ..Default::default() }.encode_to_vec(),
        )?),
        Mode::SelfTest { precision } => {
            Ok(output.write_all(&self_test::run(open()?, &precision)?.encode_to_vec())?)
        }
        Mode::TestGraphs { precision } => self_test::check_graphs(open()?, &precision),
        Mode::TestKernels { precision } => {
            Ok(output.write_all(&self_test::check_kernels(open()?, &precision)?.encode_to_vec())?)
        }
        Mode::Serve { blobs, duty, memory, kernels } => {
            let backend = open()?;
            backend.limit_memory(memory);
            session::serve(backend, BlobFolder::open(blobs)?, duty, &kernels, output)
        }
    }
}
