//! TUMBLE, HOP and CUMULATE windows: their arithmetic (`spec`), their logical plan node (`node`), and the copying of
//! rows into them (`copies`). Start with [`WindowSpec`].

mod copies;
mod node;
mod spec;

pub use copies::WindowCopies;
pub use node::Window;
pub use spec::WindowSpec;
