use std::{fs, path::Path};

#[test]
fn every_target_takes_its_seeds_and_each_of_their_beginnings() {
    let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds")).unwrap();
    let mut count = 0;
    for folder in folders.map(Result::unwrap) {
        let target = kuryr_fuzzing::target(folder.file_name().to_str().unwrap());
        for seed in fs::read_dir(folder.path()).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap()) {
            (0..=seed.len()).rev().step_by(5).for_each(|length| target(&seed[..length]));
            count += 1;
        }
    }
    assert!(count >= 4, "only {count} seeds");
}
