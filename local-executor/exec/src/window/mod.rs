//! TUMBLE, HOP, CUMULATE and SESSION: their arithmetic, their logical nodes, their planning and their operator.

mod copies;
mod node;
mod spec;

pub use copies::WindowCopies;
pub use node::Window;
pub use spec::WindowSpec;
