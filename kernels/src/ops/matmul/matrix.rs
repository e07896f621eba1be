//! A strided matrix in host memory, as the CPU's matmuls take it.

/// An f32 matrix: the address of its first element, and the elements between rows and between columns.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub address: usize,
    pub down: usize,
    pub across: usize,
}

impl Matrix {
    /// A row-major matrix whose rows lie `down` apart.
    pub fn rows(address: usize, down: usize) -> Matrix {
        Matrix { address, down, across: 1 }
    }

    /// The part from this row and column on.
    #[inline(always)]
    pub fn corner(self, row: usize, column: usize) -> Matrix {
        Matrix { address: self.address + 4 * (row * self.down + column * self.across), ..self }
    }

    pub fn transposed(self) -> Matrix {
        Matrix { down: self.across, across: self.down, ..self }
    }
}
