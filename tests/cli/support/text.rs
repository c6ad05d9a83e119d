//! Text as the editors and shells of Windows save it.

const BYTE_ORDER_MARK: char = '\u{feff}';

/// UTF-8 with a byte order mark and CRLF line ends.
pub fn from_windows(text: &str) -> String {
    format!("{BYTE_ORDER_MARK}{}", text.replace('\n', "\r\n"))
}

/// What `>` writes in Windows PowerShell.
pub fn utf16(text: &str) -> Vec<u8> {
    from_windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect()
}
