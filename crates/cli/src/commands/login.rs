//! `coord login` and `logout`.

use std::fs;
use std::io::{self, IsTerminal};

use anyhow::Context;
use console::Term;
use coord_proto::v1::ListJobsRequest;
use coord_proto::{Token, printable};

use crate::arguments::Access;
use crate::client::{connect, login_file};
use crate::failure::{Failure, Outcome};
use crate::terminal::print_status;

pub async fn login(access: Access) -> Outcome {
    let token = if access.names_token() {
        access.token()?
    } else {
        access.redirect(ask().map_err(Failure::bad_input)?)
    };
    let caller = connect(&token).await?.jobs().list_jobs(ListJobsRequest {}).await?.into_inner();
    let file = login_file();
    let written = file
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| coord_coordinator::write_private(&file, &token.reveal()));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    print_status(printable(&format!(
        "logged in as {} ({}); the token is in {}, until `coord logout`",
        caller.caller_name,
        caller.caller_role,
        file.display()
    )));
    Ok(())
}

fn ask() -> anyhow::Result<Token> {
    let text = if io::stdin().is_terminal() {
        Term::stderr().write_str("Paste the token, which is not shown: ")?;
        Term::stderr().read_secure_line()?
    } else {
        io::read_to_string(io::stdin())?
    };
    text.parse().context("the token cannot be used")
}

pub fn logout() -> Outcome {
    match fs::remove_file(login_file()) {
        Ok(()) => print_status("logged out; the token itself stays valid until it is revoked"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => print_status("nobody is logged in"),
        Err(error) => Err(error).with_context(|| format!("cannot remove {}", login_file().display()))?,
    }
    Ok(())
}
