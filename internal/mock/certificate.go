package mock

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"sync"
	"time"
)

// CertificatePEM is a self-signed certificate for 127.0.0.1 and localhost, for a server or a client.
var CertificatePEM = sync.OnceValues(func() (certificate, key string) {
	private := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	encode := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return encode("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, template, private.Public(), private))),
		encode("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private)))
})

// CertificatePool trusts that certificate.
func CertificatePool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(Certificate().Leaf)
	return pool
}

// Certificate is that certificate, parsed.
func Certificate() tls.Certificate {
	certificate, key := CertificatePEM()
	return must(tls.X509KeyPair([]byte(certificate), []byte(key)))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
