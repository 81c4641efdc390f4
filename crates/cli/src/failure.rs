//! A command's error and its exit status.

use std::process::ExitCode;

use anyhow::anyhow;
use console::style;
use coord_proto::explain;
use tonic::{Code, Status};

use crate::terminal::{print_status, sanitize};

pub type Outcome<T = ()> = Result<T, Failure>;

/// An error with its exit status: 2 for bad input, and otherwise 1. `?` gives 1, except for the gRPC codes
/// that mean bad input.
pub struct Failure {
    error: anyhow::Error,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    Failed,
    BadInput,
    Interrupted,
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.downcast_ref::<Status>() {
            Some(status) if matches!(status.code(), Code::InvalidArgument | Code::NotFound) => {
                Self::bad_input(anyhow!(explain(status)))
            }
            Some(status) => Self { error: anyhow!(explain(status)), kind: Kind::Failed },
            None => Self { error, kind: Kind::Failed },
        }
    }
}

impl Failure {
    pub fn bad_input(error: impl Into<anyhow::Error>) -> Self {
        Self { error: error.into(), kind: Kind::BadInput }
    }

    /// Ctrl-C is not shown as an error. The status is still 1, so that a script does not take the job for done.
    pub fn interrupted(message: &'static str) -> Self {
        Self { error: anyhow!(message), kind: Kind::Interrupted }
    }

    pub fn report(&self) -> ExitCode {
        // Many errors include their cause in their own message.
        let add = |message: String, cause: String| {
            if message.contains(&cause) { message } else { format!("{message}: {cause}") }
        };
        let message = sanitize(self.error.chain().map(ToString::to_string).reduce(add).unwrap_or_default());
        if self.kind == Kind::Interrupted {
            print_status(message);
        } else {
            print_status(format_args!("{} {message}", style("error:").for_stderr().red().bold()));
        }
        ExitCode::from(if self.kind == Kind::BadInput { 2 } else { 1 })
    }
}
