pub mod daemons;
pub mod inspect;
pub mod machine;
pub mod plan;
pub mod run;
pub mod steer;
pub mod submit;
