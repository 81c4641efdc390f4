//! Lists the GPUs through DXGI, which needs no vendor's library.

use std::io;

use windows::Win32::Graphics::Dxgi::{
    CreateDXGIFactory1, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_QUERY_VIDEO_MEMORY_INFO, IDXGIAdapter1,
    IDXGIAdapter3, IDXGIDevice, IDXGIFactory1,
};
use windows::core::Interface;

use crate::Adapter;

pub fn adapters() -> io::Result<Vec<Adapter>> {
    // SAFETY: DXGI needs no initialisation, and the `windows` crate counts the references.
    let factory: IDXGIFactory1 = unsafe { CreateDXGIFactory1() }
        .map_err(|error| io::Error::other(format!("error {}", error.code())))?;
    // SAFETY: the call fails for the first index past the end.
    let all = (0..).map_while(|index| unsafe { factory.EnumAdapters1(index) }.ok());
    Ok(all.filter_map(|adapter| describe(&adapter)).collect())
}

fn describe(adapter: &IDXGIAdapter1) -> Option<Adapter> {
    let mut memory = DXGI_QUERY_VIDEO_MEMORY_INFO::default();
    // SAFETY: the adapter is alive, and each call writes only the structure that it is given.
    let (description, has_budget, version) = unsafe {
        let query = |newer: IDXGIAdapter3| {
            newer.QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut memory)
        };
        (
            adapter.GetDesc1().ok()?,
            adapter.cast().and_then(query).is_ok(),
            adapter.CheckInterfaceSupport(&IDXGIDevice::IID),
        )
    };
    Some(Adapter {
        name: String::from_utf16_lossy(description.Description.split(|&unit| unit == 0).next()?),
        vendor_id: description.VendorId,
        device_id: description.DeviceId,
        dedicated_bytes: description.DedicatedVideoMemory as u64,
        budget_bytes: has_budget.then_some(memory.Budget),
        driver_version: version.ok().map(|version| [48, 32, 16, 0].map(|shift| (version >> shift) as u16)),
    })
}
