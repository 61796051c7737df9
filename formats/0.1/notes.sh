grep -nH "^// NOTE" src/a.rs
