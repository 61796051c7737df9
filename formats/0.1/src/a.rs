// NOTE
fn main() {}
