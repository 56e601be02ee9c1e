//! Serde for Arrow's types, to use with `#[serde(with = …)]`.

use datafusion::arrow::datatypes::TimeUnit;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(remote = "TimeUnit")]
pub enum StoredTimeUnit {
    Second,
    Millisecond,
    Microsecond,
    Nanosecond,
}

pub mod data_type {
    use datafusion::arrow::datatypes::DataType;
    use datafusion_proto::protobuf::ArrowType;
    use prost::Message;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub fn serialize<S: Serializer>(value: &DataType, serializer: S) -> Result<S::Ok, S::Error> {
        ArrowType::try_from(value).map_err(ser::Error::custom)?.encode_to_vec().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DataType, D::Error> {
        let encoded = ArrowType::decode(Vec::<u8>::deserialize(deserializer)?.as_slice()).map_err(de::Error::custom)?;
        DataType::try_from(&encoded).map_err(de::Error::custom)
    }
}
