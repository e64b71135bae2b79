//! The GPUs, as the driver's own `nvidia-smi` lists them. That takes none of their memory.

use std::time::Duration;

use hearth_engine::Device;
use tokio::process::Command;

use super::Finding;

const CHECK: &str = "gpu";
const QUERY: &str = "--query-gpu=driver_version,compute_cap,memory.total,name";
/// A driver that has lost a card may hang.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The first for CUDA 13.
const LEAST_DRIVER: u32 = 580;
const LEAST_CAPABILITY: u32 = 8;

pub async fn check(device: Option<Device>) -> Finding {
    let wanted = match device {
        Some(Device::Cpu) => return Finding::skipped(CHECK, "--device is cpu"),
        Some(Device::Cuda(ordinal)) => Some(ordinal),
        None => None,
    };
    let finding = match list().await {
        Ok(listing) => judge(&listing, wanted.unwrap_or(0), cfg!(feature = "cuda")),
        Err(cause) => Finding::warning(
            CHECK,
            format!("none found: {cause}"),
            "Install NVIDIA's driver, or give the pod a GPU.",
        ),
    };
    finding.required(wanted.is_some())
}

async fn list() -> Result<String, String> {
    let mut command = Command::new("nvidia-smi");
    let output = command.args([QUERY, "--format=csv,noheader"]).kill_on_drop(true).output();
    match tokio::time::timeout(TIMEOUT, output).await {
        Err(_) => Err("nvidia-smi does not answer".to_owned()),
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => {
            Err("there is no nvidia-smi".to_owned())
        }
        Ok(Err(error)) => Err(format!("cannot run nvidia-smi: {error}")),
        Ok(Ok(output)) => {
            let text = String::from_utf8_lossy(&output.stdout).into_owned();
            let complaint = text.lines().next().unwrap_or("nvidia-smi failed").to_owned();
            if output.status.success() { Ok(text) } else { Err(complaint) }
        }
    }
}

fn judge(listing: &str, ordinal: usize, is_cuda_build: bool) -> Finding {
    let count = listing.lines().count();
    let fields = listing.lines().nth(ordinal).unwrap_or_default().splitn(4, ", ");
    let [driver, capability, memory, name] = fields.collect::<Vec<_>>()[..] else {
        let detail = format!("nvidia-smi lists {count}, and no GPU {ordinal}");
        return Finding::warning(CHECK, detail, "Choose another with --device.");
    };
    let major = |version: &str| version.split('.').next()?.parse::<u32>().ok();
    let detail = format!("{name}, {memory}, driver {driver} ({count} in all)");
    let remedy = if major(capability) < Some(LEAST_CAPABILITY) {
        format!("Use a card of capability {LEAST_CAPABILITY}.0 or later, not {capability}.")
    } else if major(driver) < Some(LEAST_DRIVER) {
        format!("Install driver {LEAST_DRIVER} or later, for CUDA 13.")
    } else if !is_cuda_build {
        "This is the CPU build. Use the CUDA one: `make cuda`.".to_owned()
    } else {
        return Finding::ok(CHECK, detail);
    };
    Finding::warning(CHECK, detail, &remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_has_its_own_remedy() {
        let listing = "580.65.06, 9.0, 81559 MiB, NVIDIA H100 80GB HBM3\n\
                       580.65.06, 7.5, 15360 MiB, Tesla T4\n\
                       535.104.05, 8.0, 40960 MiB, NVIDIA A100\n";
        assert_eq!(judge(listing, 0, true).remedy, None);
        let cases =
            [(0, false, "CPU build"), (1, true, "7.5"), (2, true, "580"), (3, true, "--device")];
        for (ordinal, is_cuda_build, expected) in cases {
            let remedy = judge(listing, ordinal, is_cuda_build).remedy.unwrap();
            assert!(remedy.contains(expected), "{remedy}");
        }
    }
}
