//! `fill-card VENDOR SPARE_BYTES` holds the rest of a card's memory until its standard input closes, as a game or
//! a second trainer would.

use anyhow::{Context, Result};
use coord_proto::v1::Vendor;
use coord_trainer::torch::{Backend, catch_panic, process};
use tch::{Kind, Tensor};

/// A driver cannot always give all of its free memory as one block.
const BLOCK_BYTES: u64 = 256 << 20;
/// libtorch takes 20 MiB from the driver for anything below 10 MiB.
const LEAST_BYTES: u64 = 10 << 20;

fn main() -> Result<()> {
    let argument = |position| std::env::args().nth(position).context("usage: fill-card VENDOR SPARE_BYTES");
    let backend = Backend::open(Vendor::named(&argument(1)?).context("no such vendor")?)?;
    let (spare, mut blocks) = (argument(2)?.parse()?, Vec::new());
    while let excess @ LEAST_BYTES.. = backend.gpu_memory()?.0.saturating_sub(spare) {
        blocks.push(catch_panic(|| {
            Ok(Tensor::empty(excess.min(BLOCK_BYTES) as i64, (Kind::Uint8, backend.device)))
        })?);
    }
    println!("another process leaves {} MiB free", backend.gpu_memory()?.0 >> 20);
    std::io::read_to_string(std::io::stdin())?;
    process::exit_now(0)
}
