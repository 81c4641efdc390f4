//! A job's losses, learning rates, gradient norms and samples as a TensorBoard event file. The messages have TensorFlow's field numbers.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use coord_proto::v1::{Job, LossHistory};
use prost::Message;

/// The name is fixed, so that a job which is fetched again does not show twice.
pub const EVENT_FILE: &str = "tensorboard/events.out.tfevents.0.coord";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    number: Option<f32>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
}

#[derive(Message)]
struct Image {
    #[prost(int32, tag = "1")]
    height: i32,
    #[prost(int32, tag = "2")]
    width: i32,
    #[prost(bytes = "vec", tag = "4")]
    png: Vec<u8>,
}

fn write_record(out: &mut impl Write, event: &Event) -> io::Result<()> {
    let checksum =
        |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let (length, body) = ((event.encoded_len() as u64).to_le_bytes(), event.encode_to_vec());
    [&length[..], &checksum(&length), &body, &checksum(&body)].iter().try_for_each(|part| out.write_all(part))
}

fn image(path: &Path) -> Option<Image> {
    let png = fs::read(path).ok()?;
    let side = |at: usize| Some(i32::from_be_bytes(*png.get(at..)?.first_chunk()?));
    Some(Image { width: side(16)?, height: side(20)?, png })
}

/// Writes the event file into `results`, which holds the job's files. Steps are dated by the job's speed,
/// since their own times are not kept.
pub fn write(results: &Path, job: &Job, history: &LossHistory) -> io::Result<()> {
    let folder = results.join("tensorboard");
    fs::create_dir_all(&folder)?;
    let partial = folder.join(".draft");
    let mut out = BufWriter::new(File::create(&partial)?);
    let at = |step: u32| Event {
        wall_time: job.submitted_at as f64 + f64::from(step) * job.seconds_per_step,
        step: step.into(),
        ..Default::default()
    };
    write_record(&mut out, &Event { file_version: Some("brain.Event:2".into()), ..at(0) })?;
    let mut put = |step, tag: &str, number, image| {
        write_record(
            &mut out,
            &Event {
                summary: Some(Summary { values: vec![Value { tag: tag.into(), number, image }] }),
                ..at(step)
            },
        )
    };
    let LossHistory { loss, learning_rate, gradient_norm } = history;
    for (tag, steps) in
        [("loss/training", loss), ("learning_rate", learning_rate), ("gradient_norm", gradient_norm)]
    {
        let mut known = (1..).zip(steps).filter(|(_, number)| number.is_finite());
        known.try_for_each(|(step, &number)| put(step, tag, Some(number), None))?;
    }
    job.untrained_validation_loss
        .into_iter()
        .try_for_each(|loss| put(0, "loss/held_out", Some(loss as f32), None))?;
    let mut files: Vec<_> = job.files.iter().collect();
    files.sort_by_key(|file| file.step);
    for file in files {
        let prompt = file.path.strip_suffix(".png").and_then(|stem| stem.rsplit('-').next());
        if let Some(loss) = file.validation_loss {
            put(file.step, "loss/held_out", Some(loss as f32), None)?;
        } else if let Some((prompt, image)) =
            prompt.and_then(|prompt| Some((prompt, image(&results.join(&file.path))?)))
        {
            put(file.step, &format!("samples/{prompt}"), None, Some(image))?;
        }
    }
    out.flush()?;
    coord_platform::replace(partial, results.join(EVENT_FILE))
}
