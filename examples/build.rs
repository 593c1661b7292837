//! Makes every Markdown page of the repository a doc test of this package.

use std::{env, error::Error, fs, io, path::Path, path::PathBuf};

const ROOT_PAGES: [&str; 4] = ["README.md", "ARCHITECTURE.md", "CHANGELOG.md", "CONTRIBUTING.md"];

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    let mut pages = ROOT_PAGES.map(|name| root.join(name)).to_vec();
    pages.extend(files_in(&root.join("docs"))?);
    pages.extend(files_in(&root.join("examples"))?.iter().map(|folder| folder.join("README.md")));
    for watched in ["../docs", "."] {
        println!("cargo::rerun-if-changed={watched}");
    }
    let mut modules = String::new();
    for page in pages.iter().filter(|page| page.extension() == Some("md".as_ref()) && page.exists())
    {
        let name = page.strip_prefix(&root)?.with_extension("").to_string_lossy().to_lowercase();
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        modules += &format!("#[doc = include_str!({page:?})] mod {name} {{}}\n");
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), modules)?)
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}
