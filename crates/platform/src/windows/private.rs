//! Files that only the current user may open, wherever they are.

use std::fs::File;
use std::io;
use std::os::windows::io::FromRawHandle;
use std::path::Path;

use windows::Win32::Foundation::{GENERIC_WRITE, HANDLE, HLOCAL};
use windows::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows::Win32::Security::{
    GetTokenInformation, PSECURITY_DESCRIPTOR, SECURITY_ATTRIBUTES, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows::Win32::Storage::FileSystem::{
    CREATE_NEW, CreateFileW, FILE_ATTRIBUTE_NORMAL, FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE,
};
use windows::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};
use windows::core::{HSTRING, Owned, PWSTR};

use super::io_error;

/// The user's security identifier, such as `S-1-5-21-...`. "The file's owner" would not do: in an elevated process, that is the
/// group of administrators.
fn user_id() -> windows::core::Result<String> {
    // It has room for a TOKEN_USER and the longest identifier, and is aligned for both.
    let (mut token, mut buffer, mut length, mut text) =
        (Owned::<HANDLE>::default(), [0u64; 16], 0, PWSTR::null());
    // SAFETY: each call gets the buffer's real size, and the identifier points into the buffer. The text is ours to free.
    unsafe {
        OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut *token)?;
        GetTokenInformation(
            *token,
            TokenUser,
            Some(buffer.as_mut_ptr().cast()),
            size_of_val(&buffer) as u32,
            &mut length,
        )?;
        ConvertSidToStringSidW((*buffer.as_ptr().cast::<TOKEN_USER>()).User.Sid, &mut text)?;
        let _text = Owned::new(HLOCAL(text.0.cast()));
        Ok(String::from_utf16_lossy(text.as_wide()))
    }
}

/// The file has its access list from the start, so nobody else can open it before its content is written.
pub fn create_private(path: &Path) -> io::Result<File> {
    // Only a path that starts with `\\?\` may be long, and a canonical one does.
    let whole = std::path::absolute(path)?;
    let (folder, name) = whole.parent().zip(whole.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let path = HSTRING::from(super::resolve(folder)?.join(name).as_os_str());
    // The list inherits nothing (P), and allows (A) full access (FA) to one user.
    let rules = HSTRING::from(format!("D:P(A;;FA;;;{})", user_id().map_err(io_error)?));
    let (mut descriptor, sharing) =
        (PSECURITY_DESCRIPTOR::default(), FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE);
    // SAFETY: the descriptor is ours to free, and outlives the call that reads it. The new handle has no other owner.
    unsafe {
        ConvertStringSecurityDescriptorToSecurityDescriptorW(&rules, SDDL_REVISION_1, &mut descriptor, None)
            .map_err(io_error)?;
        let _descriptor = Owned::new(HLOCAL(descriptor.0));
        let attributes = SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: descriptor.0,
            ..Default::default()
        };
        let file = CreateFileW(
            &path,
            GENERIC_WRITE.0,
            sharing,
            Some(&attributes),
            CREATE_NEW,
            FILE_ATTRIBUTE_NORMAL,
            None,
        );
        Ok(File::from_raw_handle(file.map_err(io_error)?.0))
    }
}
