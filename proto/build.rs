const FILES: [&str; 2] = ["bus.proto", "control.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(FILES, ["."])?)?;
    Ok(())
}
