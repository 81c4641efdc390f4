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
    is_bad_input: bool,
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.downcast_ref::<Status>() {
            Some(status) => Self {
                is_bad_input: matches!(status.code(), Code::InvalidArgument | Code::NotFound),
                error: anyhow!(explain(status)),
            },
            None => Self { error, is_bad_input: false },
        }
    }
}

impl Failure {
    pub fn bad_input(error: impl Into<anyhow::Error>) -> Self {
        Self { error: error.into(), is_bad_input: true }
    }

    pub fn report(&self) -> ExitCode {
        print_status(format_args!(
            "{} {}",
            style("error:").for_stderr().red().bold(),
            sanitize(format_args!("{:#}", self.error))
        ));
        ExitCode::from(if self.is_bad_input { 2 } else { 1 })
    }
}
