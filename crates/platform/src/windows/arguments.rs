//! Does for the command line what Windows' shells leave to each program.

use std::ffi::OsString;
use std::path::Path;

pub fn arguments() -> impl Iterator<Item = OsString> {
    wild::args_os().map(|argument| {
        // Tab completion writes "my dog\", whose backslash escapes the closing quote. No path has a quote.
        let unquoted = argument
            .to_str()
            .and_then(|text| text.strip_suffix('"'))
            .filter(|rest| !rest.contains('"') && (rest.contains('\\') || Path::new(rest).is_dir()));
        let argument = unquoted.map(OsString::from).unwrap_or(argument);
        let in_home = Path::new(&argument).strip_prefix("~").ok().zip(dirs::home_dir());
        in_home.map(|(rest, home)| home.join(rest).into()).unwrap_or(argument)
    })
}
